//! State that stays on a device, and several entry points over it.

use std::sync::Arc;

use super::runtime::SingleDevice;
use super::subjects::subjects;
use crate::error::{Error, Result};
use crate::exec::{Executable, JobContext};
use crate::ops::{Array, Epilogue, Op, Ops};
use crate::plan::{Bindings, Graph, Io, Module, Traced, Tracer};
use crate::progress::Monitor;

const DIMS: [usize; 2] = [3, 5];
const ADD: usize = 0;
const SWAP: usize = 1;

/// It has two states and a constant. `ADD` adds its input times the constant to the first state,
/// and gives the sum. `SWAP` exchanges the states, and gives what the second held.
fn accumulator() -> Result<Arc<Graph>> {
    let tracer = Tracer::new(Module::DENOISER);
    let first = tracer.state(&DIMS);
    let second = tracer.state(&DIMS);
    let factor = tracer.constant(&DIMS);
    let sum = Traced::compute(Op::Elementwise {
        x: &tracer.input(&DIMS),
        epilogue: Epilogue::none().with_gate(&factor).with_residual(&first),
    })?;
    tracer.update(&first, &sum)?;
    tracer.end_entry_point(&[&sum]);
    tracer.update(&first, &second)?;
    tracer.update(&second, &first)?;
    tracer.end_entry_point(&[&second]);
    Ok(Arc::new(tracer.finish()?))
}

fn bind(
    executable: &mut Executable,
    factor: f32,
    state: Option<&[Array]>,
    job: &JobContext,
) -> Result<()> {
    let bindings = Bindings {
        constants: vec![Array::filled(&DIMS, factor)],
        adapter_strengths: Vec::new(),
    };
    executable.bind(Arc::new(bindings), state, job)
}

/// The one value that all of the output has.
fn step(executable: &mut Executable, input: Option<f32>, job: &JobContext) -> Result<f32> {
    let input = input.map(|value| Array::filled(&DIMS, value));
    let io = Io {
        inputs: &Vec::from_iter(&input),
        ..Io::default()
    };
    let entry_point = if input.is_some() { ADD } else { SWAP };
    let output = executable.run(entry_point, io, job)?.swap_remove(0);
    assert_eq!(output, Array::filled(&DIMS, output.data[0]));
    Ok(output.data[0])
}

#[test]
fn state_lasts_across_runs_and_entry_points_until_the_next_bind() -> Result<()> {
    let monitor = Monitor::default();
    for subject in subjects()? {
        let runtime = SingleDevice::new(subject.executor, &monitor);
        let job = &runtime.job;
        let mut executable = runtime.compile(&accumulator()?)?;
        for factor in [2.0, 3.0] {
            bind(&mut executable, factor, None, job)?;
            let mut outputs = Vec::new();
            for input in [
                Some(1.0),
                Some(2.0),
                None,
                Some(10.0),
                None,
                Some(1.0),
                None,
            ] {
                outputs.push(step(&mut executable, input, job)? / factor);
            }
            assert_eq!(
                outputs,
                [1.0, 3.0, 0.0, 10.0, 3.0, 4.0, 10.0],
                "{}",
                subject.name
            );
            executable = executable.unbind(false).unwrap();
        }
    }
    Ok(())
}

#[test]
fn state_moves_through_the_host_to_any_other_device() -> Result<()> {
    let monitor = Monitor::default();
    let mut state = None;
    for (count, subject) in (1u8..).zip(subjects()?) {
        let runtime = SingleDevice::new(subject.executor, &monitor);
        let mut executable = runtime.compile(&accumulator()?)?;
        bind(&mut executable, 1.0, state.as_deref(), &runtime.job)?;
        assert_eq!(
            step(&mut executable, Some(1.0), &runtime.job)?,
            f32::from(count)
        );
        state = Some(executable.read_state()?);
    }
    Ok(())
}

#[test]
fn a_step_that_overflows_runs_again_from_the_same_state() -> Result<()> {
    let monitor = Monitor::default();
    for subject in subjects()? {
        let runtime = SingleDevice::new(subject.executor, &monitor);
        let job = &runtime.job;
        let mut executable = runtime.compile(&accumulator()?)?;
        bind(&mut executable, 1.0, None, job)?;
        for count in [1.0, 2.0, 3.0] {
            let sum = step(&mut executable, Some(32768.0), job)?;
            assert_eq!(sum, count * 32768.0, "{}", subject.name);
        }
    }
    Ok(())
}

#[test]
fn a_cancelled_step_leaves_the_state_as_it_was() -> Result<()> {
    let monitor = Monitor::default();
    let cancelled = Monitor::default();
    cancelled.cancel();
    for subject in subjects()? {
        let runtime = SingleDevice::new(subject.executor, &monitor);
        let job = &runtime.job;
        let mut executable = runtime.compile(&accumulator()?)?;
        bind(&mut executable, 1.0, None, job)?;
        step(&mut executable, Some(1.0), job)?;
        let result = step(&mut executable, Some(5.0), &JobContext::new(&cancelled));
        assert!(matches!(result, Err(Error::Cancelled)), "{}", subject.name);
        assert_eq!(
            step(&mut executable, Some(1.0), job)?,
            2.0,
            "{}",
            subject.name
        );
    }
    Ok(())
}
