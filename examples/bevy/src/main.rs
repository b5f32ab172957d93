//! Type a prompt and press Enter: the material appears on a lit scene while it keeps rendering.
//!
//! `cargo run --release -- [PROMPT [SCREENSHOT.png]]`
//!
//! With a screenshot's path, it saves one and exits.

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
struct Generator {
    engine: Engine,
    job: Option<Job<rushlight::Material>>,
    prompt: String,
    status: String,
    /// The frames since the job started, or since its material appeared.
    frames: u32,
    screenshot_path: Option<String>,
}

impl Generator {
    fn start_job(&mut self) {
        // A player's text must not be parsed for prompt syntax.
        let request = Request::new(&self.prompt).literal(true);
        // Replacing a job cancels it.
        self.job = Some(self.engine.spawn_texture(TextureRequest::new(request)));
        self.frames = 0;
    }
}

#[derive(Component)]
struct Rotating;

fn main() -> rushlight::Result<()> {
    let slice = Duration::from_millis(8);
    let frame = Duration::from_millis(16);
    let engine = Engine::builder(ModelSource::demo())
        .materials_model(ModelSource::demo_materials())
        .build()?
        .paced(FrameBudget::share(slice, frame));

    let mut args = std::env::args().skip(1);
    let prompt = args.next().unwrap_or("mossy cobblestone".into());
    let screenshot_path = args.next();
    let mut generator = Generator {
        engine,
        job: None,
        prompt,
        status: String::new(),
        frames: 0,
        screenshot_path,
    };
    generator.start_job();

    let window = Window {
        title: "rushlight".into(),
        resolution: (900, 480).into(),
        ..default()
    };
    App::new()
        .add_plugins(DefaultPlugins.set(WindowPlugin {
            primary_window: Some(window),
            ..default()
        }))
        .insert_resource(generator)
        .add_systems(Startup, (spawn_shapes, spawn_view))
        .add_systems(Update, (edit_prompt, poll_job, rotate, take_screenshot))
        .run();
    Ok(())
}

fn spawn_shapes(
    mut commands: Commands,
    mut meshes: ResMut<Assets<Mesh>>,
    mut materials: ResMut<Assets<StandardMaterial>>,
) {
    let mut shape = |mesh: Mesh, repeats: Vec2, position: Vec3| {
        let material = StandardMaterial {
            uv_transform: Affine2::from_scale(repeats),
            ..default()
        };
        let mesh = mesh
            .with_generated_tangents()
            .expect("Bevy's shapes have normals and UVs");
        (
            Mesh3d(meshes.add(mesh)),
            MeshMaterial3d(materials.add(material)),
            Transform::from_translation(position),
        )
    };

    let floor = Plane3d::default().mesh().size(16.0, 16.0).build();
    commands.spawn(shape(floor, Vec2::splat(6.0), Vec3::ZERO));

    let sphere = Sphere::new(1.0)
        .mesh()
        .uv(48, 24)
        .rotated_by(Quat::from_rotation_x(-std::f32::consts::FRAC_PI_2));
    let sphere = shape(sphere, Vec2::new(2.0, 1.0), Vec3::new(-1.3, 1.0, 0.0));
    commands.spawn((sphere, Rotating));

    let cube = Mesh::from(Cuboid::from_length(1.5));
    let cube = shape(cube, Vec2::ONE, Vec3::new(1.4, 0.75, 0.0));
    commands.spawn((cube, Rotating));
}

/// The light, the camera and the text panel.
fn spawn_view(mut commands: Commands) {
    let light = PointLight {
        intensity: 4e6,
        range: 40.0,
        shadow_maps_enabled: true,
        ..default()
    };
    commands.spawn((light, Transform::from_xyz(-2.5, 5.0, 4.0)));

    let eye = Transform::from_xyz(0.0, 2.8, 4.6).looking_at(Vec3::new(0.0, 0.7, 0.0), Vec3::Y);
    commands.spawn((Camera3d::default(), Tonemapping::Reinhard, eye));

    let panel = Node {
        margin: UiRect::all(px(12)),
        padding: UiRect::all(px(8)),
        ..default()
    };
    let background = BackgroundColor(Color::BLACK.with_alpha(0.8));
    commands.spawn((Text::default(), panel, background));
}

fn edit_prompt(
    mut keys: MessageReader<KeyboardInput>,
    mut generator: ResMut<Generator>,
    mut text: Single<&mut Text>,
) {
    for key in keys.read().filter(|key| key.state.is_pressed()) {
        match (&key.logical_key, &key.text) {
            (Key::Enter, _) => generator.start_job(),
            (Key::Backspace, _) => {
                generator.prompt.pop();
            }
            (_, Some(typed)) => {
                let printable = typed.chars().filter(|c| !c.is_control());
                generator.prompt.extend(printable);
            }
            _ => {}
        }
    }
    text.0 = format!("> {}_\n{}", generator.prompt, generator.status);
}

fn poll_job(
    mut generator: ResMut<Generator>,
    mut images: ResMut<Assets<Image>>,
    mut materials: ResMut<Assets<StandardMaterial>>,
) {
    generator.frames += 1;
    let Some(job) = &mut generator.job else {
        return;
    };
    let Some(result) = job.poll() else {
        let progress = job.progress();
        generator.status = format!("{} {}/{}", progress.stage, progress.done, progress.total);
        return;
    };
    generator.status = match result {
        Ok(maps) => {
            apply_maps(maps, &mut images, &mut materials);
            format!("made while {} frames were drawn", generator.frames)
        }
        Err(error) => error.to_string(),
    };
    generator.job = None;
    generator.frames = 0;
}

/// Puts the maps on every material in the scene.
fn apply_maps(
    maps: rushlight::Material,
    images: &mut Assets<Image>,
    materials: &mut Assets<StandardMaterial>,
) {
    let orm = images.add(to_bevy_image(maps.orm(), TextureFormat::Rgba8Unorm));
    let albedo = images.add(to_bevy_image(maps.albedo, TextureFormat::Rgba8UnormSrgb));
    let normal = images.add(to_bevy_image(maps.normal, TextureFormat::Rgba8Unorm));
    for (_, material) in materials.iter_mut() {
        material.base_color_texture = Some(albedo.clone());
        material.normal_map_texture = Some(normal.clone());
        material.metallic_roughness_texture = Some(orm.clone());
        material.occlusion_texture = Some(orm.clone());
        material.metallic = 1.0;
        material.perceptual_roughness = 1.0;
    }
}

/// Bevy is on another release of wgpu, so it is given pixels and not a texture.
fn to_bevy_image(map: RgbImage, format: TextureFormat) -> Image {
    let size = Extent3d {
        width: map.width(),
        height: map.height(),
        depth_or_array_layers: 1,
    };
    let bytes = DynamicImage::from(map).into_rgba8().into_raw();
    let usage = RenderAssetUsages::RENDER_WORLD;
    let mut image = Image::new(size, TextureDimension::D2, bytes, format, usage);
    let mut sampler = ImageSamplerDescriptor::linear();
    sampler.set_address_mode(ImageAddressMode::Repeat);
    image.sampler = ImageSampler::Descriptor(sampler);
    image
}

fn rotate(time: Res<Time>, shapes: Query<&mut Transform, With<Rotating>>) {
    for mut transform in shapes {
        transform.rotate_y(0.3 * time.delta_secs());
    }
}

fn take_screenshot(mut commands: Commands, mut generator: ResMut<Generator>) {
    // It waits some frames, since Bevy compiles a new material's pipeline in the background.
    if generator.job.is_some() || generator.frames <= 30 {
        return;
    }
    if let Some(path) = generator.screenshot_path.take() {
        commands
            .spawn(Screenshot::primary_window())
            .observe(save_to_disk(path))
            .observe(exit_after_screenshot);
    }
}

fn exit_after_screenshot(_: On<ScreenshotCaptured>, mut exits: MessageWriter<AppExit>) {
    exits.write(AppExit::Success);
}
