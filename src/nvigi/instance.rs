//! An instance, and the functions through which a host reaches it.

use std::ffi::CStr;
use std::sync::{Arc, LazyLock, Mutex};

use super::abi::{
    self, Code, Context, Handle, IPolledInferenceInterface, InferenceDataDescriptor, InferenceDataDescriptorArray,
    InferenceDataImage, InferenceDataText, InferenceInstance, PluginId, Status, Uid,
};
use super::cards::Card;
use super::chain::Typed;
use super::creation::Settings;
use super::delivery::Host;
use super::evaluation::Evaluation;
use super::lending::Loan;
use super::plugins::{Plugin, instance_at};
use super::scheduling::Scheduler;
use super::work::Work;
use super::{Outcome, guard, invalid};
use crate::{Engine, FrameBudget, Task};

/// `abi` comes first, so that its address is the instance's.
#[repr(C)]
pub struct Instance {
    pub abi: InferenceInstance,
    pub plugin: &'static Plugin,
    pub evaluation: Arc<Evaluation>,
    pub engine: Engine,
    pub card: Card,
    pub size: (u32, u32),
    /// The host's own `backend`.
    pub backend: String,
    /// That of the job that is running, or that ran last.
    pub budget: Arc<Mutex<FrameBudget>>,
    pub scheduler: Scheduler,
    /// After the engine, which has to go first.
    loan: Loan,
}

impl Instance {
    pub fn new(
        plugin: &'static Plugin,
        engine: Engine,
        Settings { card, size, backend, .. }: Settings,
        loan: Loan,
    ) -> Arc<Self> {
        Arc::new_cyclic(|own: &std::sync::Weak<Self>| {
            let abi = InferenceInstance {
                data: own.as_ptr().cast_mut().cast(),
                get_feature_id: Some(get_feature_id),
                get_input_signature: Some(get_signature::<false>),
                get_output_signature: Some(get_signature::<true>),
                evaluate: Some(evaluate),
                evaluate_async: Some(evaluate_async),
                cancel_async_evaluation: Some(cancel_async_evaluation),
                ..Default::default()
            };
            Self {
                abi,
                plugin,
                evaluation: Arc::default(),
                scheduler: Scheduler::of(&engine),
                engine,
                card,
                size,
                backend,
                budget: Arc::default(),
                loan,
            }
        })
    }
}

pub fn polled_interface() -> IPolledInferenceInterface {
    IPolledInferenceInterface {
        get_results: Some(get_results),
        release_results: Some(release_results),
        ..Default::default()
    }
}

extern "C" fn get_feature_id(data: Handle) -> PluginId {
    instance_at(data.cast()).map(|instance| instance.plugin.id).unwrap_or_default()
}

extern "C" fn get_signature<const OUTPUT: bool>(data: Handle) -> *const InferenceDataDescriptorArray {
    /// The inputs, and then the outputs.
    static SLOTS: LazyLock<[InferenceDataDescriptor; 6]> = LazyLock::new(|| {
        let (text, image) = (InferenceDataText::UID, InferenceDataImage::UID);
        let [picture, roughness, metallic] = abi::OUTPUTS;
        let inputs = [(abi::PROMPT, text, 0), (abi::NEGATIVE_PROMPT, text, 1), (abi::IMAGE, image, 1)];
        let slots = [inputs, [(picture, image, 0), (roughness, image, 1), (metallic, image, 1)]];
        std::array::from_fn(|place| {
            let (key, data_type, optional): (&CStr, Uid, u8) = slots[place / 3][place % 3];
            InferenceDataDescriptor { key: key.as_ptr(), data_type, optional, ..Default::default() }
        })
    });
    static SIGNATURES: LazyLock<[InferenceDataDescriptorArray; 3]> = LazyLock::new(|| {
        [&SLOTS[..3], &SLOTS[3..4], &SLOTS[3..]].map(|slots| InferenceDataDescriptorArray {
            count: slots.len(),
            items: slots.as_ptr(),
            ..Default::default()
        })
    });
    let Ok(instance) = instance_at(data.cast()) else { return std::ptr::null() };
    &SIGNATURES[if OUTPUT {
        1 + usize::from(instance.engine.model().task == Task::Materials || instance.card.makes_textures())
    } else {
        0
    }]
}

/// [`guard`] for a call that takes a context.
unsafe fn on_context(call: &str, context: *mut Context, work: impl FnOnce(&Instance, Host) -> Outcome<Code>) -> Code {
    guard(call, || {
        if context.is_null() {
            return Err(invalid("the context is null"));
        }
        // SAFETY: the context is the host's, and lives as long as the header says.
        unsafe { work(&*instance_at((*context).instance)?, Host::new(context)) }
    })
}

unsafe extern "C" fn evaluate(context: *mut Context) -> Code {
    // SAFETY: the context is the host's.
    unsafe {
        on_context("evaluate", context, |instance, host| {
            if !host.calls_back() {
                return Err(invalid("the context has no callback"));
            }
            let work = Work::read(instance, context)?;
            if work.is_ticked {
                return Err(invalid("evaluate blocks, so nothing would tick it: use evaluateAsync"));
            }
            instance.evaluation.run(work, host)
        })
    }
}

unsafe extern "C" fn evaluate_async(context: *mut Context) -> Code {
    // SAFETY: the context is the host's.
    unsafe {
        on_context("evaluateAsync", context, |instance, host| {
            if instance.loan.shares_queue {
                return Err(invalid(
                    "the instance shares the host's only queue: give it a queueCompute or a lockQueue",
                ));
            }
            instance.evaluation.spawn(Work::read(instance, context)?, host)
        })
    }
}

unsafe extern "C" fn cancel_async_evaluation(context: *mut Context) -> Code {
    // SAFETY: the context is the host's.
    unsafe { on_context("cancelAsyncEvaluation", context, |instance, _| instance.evaluation.cancel()) }
}

unsafe extern "C" fn get_results(context: *mut Context, wait: u8, status: *mut Status) -> Code {
    // SAFETY: the context is the host's, and the state is null or writable.
    unsafe {
        on_context("getResults", context, |instance, host| {
            let Some(parked) = instance.evaluation.poll(host, wait != 0) else { return Ok(Code::NotReady) };
            status.as_mut().into_iter().for_each(|status| *status = parked);
            Ok(Code::Ok)
        })
    }
}

unsafe extern "C" fn release_results(context: *mut Context, answer: Status) -> Code {
    // SAFETY: the context is the host's.
    unsafe { on_context("releaseResults", context, |instance, host| instance.evaluation.release(host, answer)) }
}
