//! Type a prompt and press Enter: the material appears on a lit scene while it keeps rendering.
//!
//! `cargo run --release --example type_a_material -- [PROMPT [SCREENSHOT.png]]`
//!
//! With a screenshot's path, it saves one and exits.

use bevy::core_pipeline::tonemapping::Tonemapping;
use bevy::input::keyboard::{Key, KeyboardInput};
use bevy::math::Affine2;
use bevy::prelude::*;
use bevy::render::view::screenshot::{Screenshot, ScreenshotCaptured, save_to_disk};
use bevy_rushlight::rushlight::{Engine, ModelSource};
use bevy_rushlight::{GenerateMaterial, MaterialFinished, MaterialProgress, RushlightPlugin};

/// The text panel, which is also the entity that asks for the material.
#[derive(Component, Default)]
struct Panel {
    prompt: String,
    status: String,
    /// The frames since the job started, or since its material appeared.
    frames: u32,
}

#[derive(Resource)]
struct Arguments {
    prompt: String,
    screenshot_path: Option<String>,
}

#[derive(Component)]
struct Rotating;

fn main() -> AppExit {
    let mut args = std::env::args().skip(1);
    let arguments = Arguments {
        prompt: args.next().unwrap_or("mossy cobblestone".into()),
        screenshot_path: args.next(),
    };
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
        .add_plugins(RushlightPlugin::new(Engine::builder(ModelSource::demo())))
        .insert_resource(arguments)
        .add_systems(Startup, (spawn_shapes, spawn_view))
        .add_systems(Update, (edit_prompt, rotate, take_screenshot))
        .add_observer(show_material)
        .run()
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
fn spawn_view(mut commands: Commands, arguments: Res<Arguments>) {
    let light = PointLight {
        intensity: 4e6,
        range: 40.0,
        shadow_maps_enabled: true,
        ..default()
    };
    commands.spawn((light, Transform::from_xyz(-2.5, 5.0, 4.0)));

    let eye = Transform::from_xyz(0.0, 2.8, 4.6).looking_at(Vec3::new(0.0, 0.7, 0.0), Vec3::Y);
    commands.spawn((Camera3d::default(), Tonemapping::Reinhard, eye));

    let node = Node {
        margin: UiRect::all(px(12)),
        padding: UiRect::all(px(8)),
        ..default()
    };
    let background = BackgroundColor(Color::BLACK.with_alpha(0.8));
    let panel = Panel {
        prompt: arguments.prompt.clone(),
        ..default()
    };
    let request = GenerateMaterial::from_prompt(&arguments.prompt);
    commands.spawn((Text::default(), node, background, panel, request));
}

fn edit_prompt(
    mut commands: Commands,
    mut keys: MessageReader<KeyboardInput>,
    panel: Single<(Entity, &mut Panel, &mut Text, Option<&MaterialProgress>)>,
) {
    let (entity, mut panel, mut text, progress) = panel.into_inner();
    for key in keys.read().filter(|key| key.state.is_pressed()) {
        match (&key.logical_key, &key.text) {
            (Key::Enter, _) => {
                let request = GenerateMaterial::from_prompt(&panel.prompt);
                commands.entity(entity).insert(request);
                panel.frames = 0;
            }
            (Key::Backspace, _) => {
                panel.prompt.pop();
            }
            (_, Some(typed)) => {
                let printable = typed.chars().filter(|c| !c.is_control());
                panel.prompt.extend(printable);
            }
            _ => {}
        }
    }
    panel.frames += 1;
    if let Some(progress) = progress.map(MaterialProgress::get) {
        panel.status = format!("{} {:.0}%", progress.stage, 100.0 * progress.fraction);
    }
    text.0 = format!("> {}_\n{}", panel.prompt, panel.status);
}

/// Puts the maps on every material in the scene.
fn show_material(
    finished: On<MaterialFinished>,
    mut panel: Single<&mut Panel>,
    mut materials: ResMut<Assets<StandardMaterial>>,
) {
    panel.status = match &finished.result {
        Ok(images) => {
            for (_, material) in materials.iter_mut() {
                images.apply(material);
            }
            format!("made while {} frames were drawn", panel.frames)
        }
        Err(error) => error.to_string(),
    };
    panel.frames = 0;
}

fn rotate(time: Res<Time>, shapes: Query<&mut Transform, With<Rotating>>) {
    for mut transform in shapes {
        transform.rotate_y(0.3 * time.delta_secs());
    }
}

fn take_screenshot(
    mut commands: Commands,
    mut arguments: ResMut<Arguments>,
    panel: Single<&Panel, Without<GenerateMaterial>>,
) {
    // It waits some frames, since Bevy compiles a new material's pipeline in the background.
    if panel.frames <= 30 {
        return;
    }
    if let Some(path) = arguments.screenshot_path.take() {
        commands
            .spawn(Screenshot::primary_window())
            .observe(save_to_disk(path))
            .observe(exit_after_screenshot);
    }
}

fn exit_after_screenshot(_: On<ScreenshotCaptured>, mut exits: MessageWriter<AppExit>) {
    exits.write(AppExit::Success);
}
