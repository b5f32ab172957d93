//! The functions of `InferenceInstance` and `IPolledInferenceInterface`.

use std::ffi::CStr;
use std::sync::LazyLock;

use super::abi::{
    self, Context, ExecutionState, Handle, IPolledInferenceInterface, InferenceDataDescriptor,
    InferenceDataDescriptorArray, InferenceDataImage, InferenceDataText, InferenceInstance,
    PluginId, ResultCode,
};
use super::batch::Batch;
use super::delivery::HostContext;
use super::error::{Result, invalid_parameter};
use super::guard::guard;
use super::instance::Instance;
use super::registry::find_instance;
use super::request::BatchRequest;
use super::typed::Typed;
use crate::Task;

pub fn instance_functions() -> InferenceInstance {
    InferenceInstance {
        get_feature_id: Some(get_feature_id),
        get_input_signature: Some(get_input_signature),
        get_output_signature: Some(get_output_signature),
        evaluate: Some(evaluate),
        evaluate_async: Some(evaluate_async),
        cancel_async_evaluation: Some(cancel_async_evaluation),
        ..Default::default()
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
    match find_instance(data.cast()) {
        Ok(instance) => instance.plugin.id,
        Err(_) => PluginId::default(),
    }
}

/// An `InferenceDataDescriptorArray` that owns its items.
struct Signature {
    abi: InferenceDataDescriptorArray,
    _slots: Vec<InferenceDataDescriptor>,
}

impl Signature {
    fn new(slots: Vec<InferenceDataDescriptor>) -> Self {
        let abi = InferenceDataDescriptorArray {
            count: slots.len(),
            items: slots.as_ptr(),
            ..Default::default()
        };
        Self { abi, _slots: slots }
    }
}

fn required<T: Typed>(key: &'static CStr) -> InferenceDataDescriptor {
    InferenceDataDescriptor {
        key: key.as_ptr(),
        data_type: T::UID,
        ..Default::default()
    }
}

fn optional<T: Typed>(key: &'static CStr) -> InferenceDataDescriptor {
    InferenceDataDescriptor {
        optional: 1,
        ..required::<T>(key)
    }
}

static INPUTS: LazyLock<Signature> = LazyLock::new(|| {
    Signature::new(vec![
        required::<InferenceDataText>(abi::SLOT_PROMPT),
        optional::<InferenceDataText>(abi::SLOT_NEGATIVE_PROMPT),
        optional::<InferenceDataImage>(abi::SLOT_IMAGE),
    ])
});

static IMAGE_OUTPUTS: LazyLock<Signature> =
    LazyLock::new(|| Signature::new(vec![required::<InferenceDataImage>(abi::SLOT_IMAGE)]));

static MATERIAL_OUTPUTS: LazyLock<Signature> = LazyLock::new(|| {
    Signature::new(vec![
        required::<InferenceDataImage>(abi::SLOT_IMAGE),
        optional::<InferenceDataImage>(abi::SLOT_ROUGHNESS),
        optional::<InferenceDataImage>(abi::SLOT_METALLIC),
    ])
});

extern "C" fn get_input_signature(data: Handle) -> *const InferenceDataDescriptorArray {
    match find_instance(data.cast()) {
        Ok(_) => &INPUTS.abi,
        Err(_) => std::ptr::null(),
    }
}

extern "C" fn get_output_signature(data: Handle) -> *const InferenceDataDescriptorArray {
    let Ok(instance) = find_instance(data.cast()) else {
        return std::ptr::null();
    };
    let model = &instance.model;
    if model.task() == Task::Materials || model.card.has_materials_model() {
        &MATERIAL_OUTPUTS.abi
    } else {
        &IMAGE_OUTPUTS.abi
    }
}

/// [`guard`] for a function that takes an execution context.
unsafe fn guard_context(
    function: &str,
    context: *mut Context,
    body: impl FnOnce(&Instance, HostContext) -> Result<ResultCode>,
) -> ResultCode {
    guard(function, || {
        if context.is_null() {
            return Err(invalid_parameter("the context is null"));
        }
        // SAFETY: the context is the host's, and lives as long as the header says.
        unsafe {
            let instance = find_instance((*context).instance)?;
            body(&instance, HostContext::new(context))
        }
    })
}

unsafe extern "C" fn evaluate(context: *mut Context) -> ResultCode {
    // SAFETY: the context is the host's.
    unsafe {
        guard_context("evaluate", context, |instance, host_context| {
            if !host_context.has_callback() {
                return Err(invalid_parameter("the context has no callback"));
            }
            let request = BatchRequest::read(&instance.model, context)?;
            let batch = Batch::new(&instance.model, request);
            if batch.request.is_ticked {
                return Err(invalid_parameter(
                    "evaluate blocks, so nothing would tick it: use evaluateAsync",
                ));
            }
            instance.evaluator.run(batch, host_context)
        })
    }
}

unsafe extern "C" fn evaluate_async(context: *mut Context) -> ResultCode {
    // SAFETY: the context is the host's.
    unsafe {
        guard_context("evaluateAsync", context, |instance, host_context| {
            if let Some(device) = &instance.model.shared_device
                && device.has_unsynchronized_queue
            {
                return Err(invalid_parameter(
                    "the instance shares the host's only queue: give it a queueCompute or a \
                     lockQueue",
                ));
            }
            let request = BatchRequest::read(&instance.model, context)?;
            let batch = Batch::new(&instance.model, request);
            instance.evaluator.spawn(batch, host_context)
        })
    }
}

unsafe extern "C" fn cancel_async_evaluation(context: *mut Context) -> ResultCode {
    // SAFETY: the context is the host's.
    unsafe {
        guard_context("cancelAsyncEvaluation", context, |instance, _| {
            instance.evaluator.cancel()
        })
    }
}

unsafe extern "C" fn get_results(
    context: *mut Context,
    wait: u8,
    out: *mut ExecutionState,
) -> ResultCode {
    // SAFETY: the context is the host's, and `out` is null or writable.
    unsafe {
        guard_context("getResults", context, |instance, host_context| {
            let Some(state) = instance.evaluator.poll(host_context, wait != 0) else {
                return Ok(ResultCode::NotReady);
            };
            if let Some(out) = out.as_mut() {
                *out = state;
            }
            Ok(ResultCode::Ok)
        })
    }
}

unsafe extern "C" fn release_results(
    context: *mut Context,
    response: ExecutionState,
) -> ResultCode {
    // SAFETY: the context is the host's.
    unsafe {
        guard_context("releaseResults", context, |instance, host_context| {
            instance.evaluator.release(host_context, response)
        })
    }
}
