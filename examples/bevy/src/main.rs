//! Type a prompt and press Enter: the material appears on a lit scene while the frames go on.
//!
//! `cargo run --release -- [PROMPT [SCREENSHOT.png]]`. With a screenshot's path, it saves one and exits.

use std::time::Duration;

use bevy::asset::RenderAssetUsages;
use bevy::core_pipeline::tonemapping::Tonemapping;
use bevy::image::{ImageAddressMode, ImageSampler, ImageSamplerDescriptor};
use bevy::input::keyboard::{Key, KeyboardInput};
use bevy::math::Affine2;
use bevy::prelude::*;
use bevy::render::render_resource::{Extent3d, TextureDimension, TextureFormat};
use bevy::render::view::screenshot::{Screenshot, ScreenshotCaptured, save_to_disk};
use rushlight::image::{DynamicImage, RgbImage};
use rushlight::{Engine, FrameBudget, Job, ModelSource, Request, TextureRequest};

#[derive(Resource)]
struct Studio {
    engine: Engine,
    job: Option<Job<rushlight::Material>>,
    typed: String,
    status: String,
    /// The frames since the job began, or since its material appeared.
    frames: u32,
    screenshot: Option<String>,
}

impl Studio {
    fn begin(&mut self) {
        // A player's text is only text. Replacing a job cancels it.
        self.job = Some(self.engine.spawn_texture(TextureRequest::new(Request::new(&self.typed).literal(true))));
        self.frames = 0;
    }
}

#[derive(Component)]
struct Turning;

fn main() -> rushlight::Result<()> {
    let builder = Engine::builder(ModelSource::demo()).materials_model(ModelSource::demo_materials());
    let engine = builder.build()?.paced(FrameBudget::share(Duration::from_millis(8), Duration::from_millis(16)));
    let mut words = std::env::args().skip(1);
    let (typed, screenshot) = (words.next().unwrap_or("mossy cobblestone".into()), words.next());
    let mut studio = Studio { engine, job: None, typed, status: String::new(), frames: 0, screenshot };
    studio.begin();
    let window = Window { title: "rushlight".into(), resolution: (900, 480).into(), ..default() };
    App::new()
        .add_plugins(DefaultPlugins.set(WindowPlugin { primary_window: Some(window), ..default() }))
        .insert_resource(studio)
        .add_systems(Startup, scene)
        .add_systems(Update, (typing, dress, turn, shoot))
        .run();
    Ok(())
}

fn scene(mut commands: Commands, mut meshes: ResMut<Assets<Mesh>>, mut materials: ResMut<Assets<StandardMaterial>>) {
    let mut shape = |mesh: Mesh, repeats: Vec2, at: Vec3| {
        let material = StandardMaterial { uv_transform: Affine2::from_scale(repeats), ..default() };
        let mesh = mesh.with_generated_tangents().expect("Bevy's shapes have normals and UVs");
        (Mesh3d(meshes.add(mesh)), MeshMaterial3d(materials.add(material)), Transform::from_translation(at))
    };
    let ball = Sphere::new(1.0).mesh().uv(48, 24).rotated_by(Quat::from_rotation_x(-std::f32::consts::FRAC_PI_2));
    commands.spawn(shape(Plane3d::default().mesh().size(16.0, 16.0).build(), Vec2::splat(6.0), Vec3::ZERO));
    commands.spawn((shape(ball, Vec2::new(2.0, 1.0), Vec3::new(-1.3, 1.0, 0.0)), Turning));
    commands.spawn((shape(Cuboid::from_length(1.5).into(), Vec2::ONE, Vec3::new(1.4, 0.75, 0.0)), Turning));
    let lamp = PointLight { intensity: 4e6, range: 40.0, shadow_maps_enabled: true, ..default() };
    commands.spawn((lamp, Transform::from_xyz(-2.5, 5.0, 4.0)));
    let eye = Transform::from_xyz(0.0, 2.8, 4.6).looking_at(Vec3::new(0.0, 0.7, 0.0), Vec3::Y);
    commands.spawn((Camera3d::default(), Tonemapping::Reinhard, eye));
    let panel = Node { margin: UiRect::all(px(12)), padding: UiRect::all(px(8)), ..default() };
    commands.spawn((Text::default(), panel, BackgroundColor(Color::BLACK.with_alpha(0.8))));
}

fn typing(mut keys: MessageReader<KeyboardInput>, mut studio: ResMut<Studio>, mut text: Single<&mut Text>) {
    for key in keys.read().filter(|key| key.state.is_pressed()) {
        match (&key.logical_key, &key.text) {
            (Key::Enter, _) => studio.begin(),
            (Key::Backspace, _) => drop(studio.typed.pop()),
            (_, Some(typed)) => studio.typed.extend(typed.chars().filter(|c| !c.is_control())),
            _ => {}
        }
    }
    text.0 = format!("> {}_\n{}", studio.typed, studio.status);
}

/// Bevy is on another release of wgpu, so it is given pixels and not a texture.
fn image(map: RgbImage, format: TextureFormat) -> Image {
    let size = Extent3d { width: map.width(), height: map.height(), depth_or_array_layers: 1 };
    let bytes = DynamicImage::from(map).into_rgba8().into_raw();
    let mut sampler = ImageSamplerDescriptor::linear();
    sampler.set_address_mode(ImageAddressMode::Repeat);
    let image = Image::new(size, TextureDimension::D2, bytes, format, RenderAssetUsages::RENDER_WORLD);
    Image { sampler: ImageSampler::Descriptor(sampler), ..image }
}

fn dress(
    mut studio: ResMut<Studio>,
    mut images: ResMut<Assets<Image>>,
    mut materials: ResMut<Assets<StandardMaterial>>,
) {
    studio.frames += 1;
    let Some(job) = &mut studio.job else { return };
    studio.status = match job.poll() {
        None => {
            return studio.status = format!("{} {}/{}", job.progress().stage, job.progress().done, job.progress().total);
        }
        Some(Err(why)) => why.to_string(),
        Some(Ok(made)) => {
            let orm = images.add(image(made.orm(), TextureFormat::Rgba8Unorm));
            let albedo = images.add(image(made.albedo, TextureFormat::Rgba8UnormSrgb));
            let normal = images.add(image(made.normal, TextureFormat::Rgba8Unorm));
            for (_, material) in materials.iter_mut() {
                (material.base_color_texture, material.normal_map_texture) =
                    (Some(albedo.clone()), Some(normal.clone()));
                (material.metallic_roughness_texture, material.occlusion_texture) =
                    (Some(orm.clone()), Some(orm.clone()));
                (material.metallic, material.perceptual_roughness) = (1.0, 1.0);
            }
            format!("made while {} frames were drawn", studio.frames)
        }
    };
    (studio.job, studio.frames) = (None, 0);
}

fn turn(time: Res<Time>, shapes: Query<&mut Transform, With<Turning>>) {
    shapes.into_iter().for_each(|mut shape| shape.rotate_y(0.3 * time.delta_secs()));
}

/// It waits a little, since Bevy compiles a new material's pipeline in the background.
fn shoot(mut commands: Commands, mut studio: ResMut<Studio>) {
    let ready = studio.job.is_none() && studio.frames > 30;
    if let Some(path) = studio.screenshot.take_if(|_| ready) {
        let exit = |_: On<ScreenshotCaptured>, mut exits: MessageWriter<AppExit>| _ = exits.write(AppExit::Success);
        commands.spawn(Screenshot::primary_window()).observe(save_to_disk(path)).observe(exit);
    }
}
