//! The plugin in an app with no window and no renderer.

use std::sync::Arc;
use std::time::Duration;

use bevy::math::Affine2;
use bevy::prelude::*;
use bevy_rushlight::rushlight::{Engine, EngineBuilder, Error, Filter, ModelSource};
use bevy_rushlight::rushlight::{Request, TextureRequest};
use bevy_rushlight::{GenerateMaterial, MaterialFinished, MaterialProgress, RushlightPlugin};

#[derive(Resource, Default)]
struct Finished(Vec<MaterialFinished>);

fn app(builder: EngineBuilder) -> App {
    let mut app = App::new();
    app.add_plugins((MinimalPlugins, AssetPlugin::default()))
        .init_asset::<Image>()
        .init_asset::<StandardMaterial>()
        .add_plugins(RushlightPlugin::new(builder))
        .init_resource::<Finished>()
        .add_observer(|event: On<MaterialFinished>, mut all: ResMut<Finished>| {
            all.0.push(event.clone());
        });
    app
}

fn run_until(app: &mut App, is_done: impl Fn(&World) -> bool) {
    for _ in 0..20_000 {
        app.update();
        if is_done(app.world()) {
            return;
        }
        std::thread::sleep(Duration::from_millis(8));
    }
    panic!("it never happened");
}

fn first_result(app: &mut App) -> MaterialFinished {
    run_until(app, |world| !world.resource::<Finished>().0.is_empty());
    app.world().resource::<Finished>().0[0].clone()
}

fn request(prompt: &str, steps: u32) -> TextureRequest {
    TextureRequest::new(Request::new(prompt).steps(steps).seed(1)).size(64)
}

#[test]
fn an_entity_gets_the_material_of_its_last_request_and_keeps_its_settings() {
    let mut app = app(Engine::builder(ModelSource::demo()));
    let uv_transform = Affine2::from_scale(Vec2::splat(3.0));
    let plain: Handle<StandardMaterial> = app.world_mut().add_asset(StandardMaterial {
        uv_transform,
        ..default()
    });
    let endless = GenerateMaterial(request("lava", 1000));
    let entity = app.world_mut().spawn((MeshMaterial3d(plain), endless)).id();
    run_until(&mut app, |world| {
        let progress = world.get::<MaterialProgress>(entity);
        progress.is_some_and(|progress| progress.get().fraction > 0.0)
    });
    let bricks = request("red brick wall", 2);
    let mut entry = app.world_mut().entity_mut(entity);
    entry.insert(GenerateMaterial(bricks.clone()));
    let images = first_result(&mut app).result.unwrap();

    let world = app.world();
    assert!(world.get::<GenerateMaterial>(entity).is_none());
    assert!(world.get::<MaterialProgress>(entity).is_none());
    let handle = world.get::<MeshMaterial3d<StandardMaterial>>(entity);
    let materials = world.resource::<Assets<StandardMaterial>>();
    let material = materials.get(handle.unwrap()).unwrap();
    assert_eq!(material.uv_transform, uv_transform);
    assert_eq!(material.base_color_texture, Some(images.albedo.clone()));

    let albedo = world
        .resource::<Assets<Image>>()
        .get(&images.albedo)
        .unwrap();
    assert_eq!(albedo.texture_descriptor.mip_level_count, 7);
    let engine = Engine::builder(ModelSource::demo()).build().unwrap();
    let expected = engine.texture(&bricks).unwrap().albedo;
    for (texel, pixel) in albedo
        .data
        .as_ref()
        .unwrap()
        .chunks(4)
        .zip(expected.pixels())
    {
        assert_eq!(texel[..3], pixel.0);
    }
}

fn error_of(builder: EngineBuilder) -> Arc<Error> {
    let mut app = app(builder);
    app.world_mut().spawn(GenerateMaterial::from_prompt("lava"));
    first_result(&mut app).result.unwrap_err()
}

#[test]
fn a_blocked_prompt_and_a_missing_model_are_reported() {
    let filtered = Engine::builder(ModelSource::demo()).filter(Filter::new().words(["lava"]));
    assert!(matches!(*error_of(filtered), Error::Blocked(_)));
    let missing = error_of(Engine::builder("absent.gguf"));
    assert!(missing.to_string().contains("absent.gguf"));
}
