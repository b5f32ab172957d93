//! A graph's state under a router, which may split it and move it.

use std::sync::Arc;

use fastrand::Rng;

use super::{BaseMemory, Machine, MachineOptions, Router, Workloads};
use crate::error::Result;
use crate::exec::tests::{random_array, random_weight_as};
use crate::ops::{Array, Linear, Ops};
use crate::plan::{Graph, Module, Runtime, Tracer};
use crate::progress::Monitor;
use crate::weights::Encoding;

const WIDTH: usize = 64;
const BASE: BaseMemory = BaseMemory {
    bytes: 0,
    held_bytes: 0,
};

/// `h ← W₂ · (W₁ · h + x)`.
struct Recurrence {
    layers: [Linear; 2],
    x: Array,
}

impl Recurrence {
    fn new() -> Self {
        let rng = &mut Rng::with_seed(0);
        let layer = |_| Linear {
            weight: random_weight_as(rng, &[WIDTH, WIDTH], Encoding::F32),
            bias: None,
        };
        Self {
            layers: std::array::from_fn(layer),
            x: random_array(rng, &[1, WIDTH]),
        }
    }

    fn graph(&self) -> Result<Arc<Graph>> {
        let tracer = Tracer::new(Module::DENOISER);
        let state = tracer.state(&[1, WIDTH]);
        let hidden = state.linear_add(&self.layers[0], &tracer.input(&[1, WIDTH]))?;
        let next = hidden.linear(&self.layers[1])?;
        tracer.update(&state, &next)?;
        tracer.end_entry_point(&[&next]);
        Ok(Arc::new(tracer.finish()?))
    }

    fn next(&self, state: &[f32]) -> Result<Vec<f32>> {
        let multiply = |layer: &Linear, x: &[f32]| -> Result<Vec<f32>> {
            let dot = |row: &[f32]| row.iter().zip(x).map(|(w, x)| w * x).sum();
            Ok(layer.weight.to_vec()?.chunks(WIDTH).map(dot).collect())
        };
        let mut hidden = multiply(&self.layers[0], state)?;
        for (hidden, x) in hidden.iter_mut().zip(&self.x.data) {
            *hidden += x;
        }
        multiply(&self.layers[1], &hidden)
    }
}

#[test]
fn state_survives_a_split_across_devices_and_a_new_plan() -> Result<()> {
    let network = Recurrence::new();
    let graph = network.graph()?;
    for (backend, devices) in [("cpu", 1), ("candle", 1), ("cpu&candle", 2)] {
        let options = MachineOptions {
            backend: backend.into(),
            ..MachineOptions::default()
        };
        let machine = Machine::new(&options, 1)?;
        let workloads = Workloads::new(|runtime| runtime.bind(&graph, Vec::new()).map(drop));
        assert_eq!(machine.fit(&workloads, BASE)?.modules.len(), devices);
        let monitor = Monitor::default();
        let router = Router::new(&machine, &workloads, BASE, &monitor)?;
        let mut session = router.bind(&graph, Vec::new())?;
        let mut expected = vec![0.0; WIDTH];
        for step in 0..4 {
            if step == 2 {
                machine.set_max_vram("cpu=1")?;
            }
            expected = network.next(&expected)?;
            let found = session.call(0, &[&network.x])?;
            for (found, expected) in found.data.iter().zip(&expected) {
                assert!((found - expected).abs() < 1e-4, "step {step} on {backend}");
            }
        }
        assert_eq!(router.report().fit.devices[0].budget_bytes, 1 << 30);
    }
    Ok(())
}

#[test]
fn fit_counts_state() -> Result<()> {
    let options = MachineOptions {
        backend: "cpu".into(),
        ..MachineOptions::default()
    };
    let machine = Machine::new(&options, 1)?;
    let peak_with_state = |rows: usize| -> Result<u64> {
        let tracer = Tracer::new(Module::VAE);
        let cache = tracer.state(&[rows, 256]);
        tracer.end_entry_point(&[&cache.narrow(0, 0..1)?]);
        let graph = Arc::new(tracer.finish()?);
        let workloads = Workloads::new(|runtime| runtime.bind(&graph, Vec::new()).map(drop));
        Ok(machine.fit(&workloads, BASE)?.devices[0].peak_bytes)
    };
    assert_eq!(peak_with_state(1025)? - peak_with_state(1)?, 1024 * 256 * 4);
    Ok(())
}
