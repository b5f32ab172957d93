//! Every struct, id and constant that crosses the C boundary.
//!
//! A C `bool` is a `u8` here, since a host may store any byte in it.

use std::ffi::{CStr, CString, c_char, c_long, c_ulong, c_void};

use super::typed::{Base, Typed, Uid, typed};

/// Null, or a zero-terminated UTF-8 string.
pub type CStrPtr = *const c_char;
pub type Handle = *mut c_void;

/// `text` for a host, with a space in place of any zero byte.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// A seed for a host, with -1 for none.
pub fn optional_seed(seed: Option<u64>) -> i64 {
    seed.map_or(-1, |seed| seed as i64)
}

/// An `NvigiResult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ResultCode {
    Ok = 0,
    DriverOutOfDate = 1 << 24,
    InvalidParameter = 4 << 24,
    NoSupportedHardwareFound = 5 << 24,
    MissingInterface = 6 << 24,
    InvalidState = 8 << 24,
    Exception = 9 << 24,
    InsufficientResources = 12 << 24,
    NotReady = 13 << 24,
    NoImplementation = 16 << 24,
    TimedOut = 18 << 24,
    PermissionDenied = 19 << 24,
    Canceled = 28 << 24,
}

/// An `InferenceExecutionState`.
pub type ExecutionState = u32;
pub const STATE_INVALID: ExecutionState = 0;
pub const STATE_DONE: ExecutionState = 1 << 24;
pub const STATE_CANCEL: ExecutionState = 2 << 24;
pub const STATE_DATA_PENDING: ExecutionState = 3 << 24;
pub const STATE_BLOCKED: ExecutionState = 64 << 24;

pub const JOB_RUNNING: u32 = 1;
pub const JOB_DONE: u32 = 2;
pub const JOB_CANCELLED: u32 = 3;
pub const JOB_FAILED: u32 = 4;

pub const FLAG_REQUIRES_DOWNLOAD: u32 = 1;
pub const FLAG_TEXT_TO_IMAGE: u32 = 1 << 24;
pub const FLAG_IMAGE_TO_IMAGE: u32 = 2 << 24;
pub const FLAG_MATERIAL_MAPS: u32 = 4 << 24;
pub const FLAG_REFERENCE_EDITING: u32 = 8 << 24;

pub const LOCATION_CPU: u32 = 1;
pub const LOCATION_GPU: u32 = 2;

pub const LOG_LEVEL_DEFAULT: u32 = 1;
pub const LOG_LEVEL_VERBOSE: u32 = 2;
pub const LOG_TYPE_INFO: u32 = 0;
pub const LOG_TYPE_WARN: u32 = 1;
pub const LOG_TYPE_ERROR: u32 = 2;

pub const SLOT_PROMPT: &CStr = c"text";
pub const SLOT_NEGATIVE_PROMPT: &CStr = c"negative_text";
pub const SLOT_IMAGE: &CStr = c"image";
pub const SLOT_ROUGHNESS: &CStr = c"roughness";
pub const SLOT_METALLIC: &CStr = c"metallic";
pub const SLOT_MATERIAL: &CStr = c"material";
pub const SLOT_VIDEO: &CStr = c"video";
/// An image model has only the first.
pub const OUTPUT_SLOTS: [&CStr; 3] = [SLOT_IMAGE, SLOT_ROUGHNESS, SLOT_METALLIC];

pub const VENDOR_ANY: u32 = 0;
pub const VENDOR_NONE: u32 = 1;
pub const VENDOR_NVIDIA: u32 = 0x10DE;
pub const SDK_MAGIC: u64 = 0xAB15;
pub const PLUGIN_API: Version = Version::new(0, 0, 1);

pub const CORE_ID: PluginId = PluginId::new(0x42534BCF_590C_40A9_8083_653F978CCD1B, 1737479);
pub const HWI_COMMON_ID: PluginId = PluginId::new(0x3126C2D9_FC19_4B27_B8DF_85BE10450A39, 1643660);
#[cfg(feature = "cuda")]
pub const HWI_CUDA_ID: PluginId = PluginId::new(0xF991D01A_8E38_43F9_9696_817E5CAE94DD, 16036855);
pub const CPU_ID: PluginId = PluginId::new(0x25791679_588A_4B81_AB9C_167B408C28EE, 13111732);
pub const CUDA_ID: PluginId = PluginId::new(0xCCCB584E_C6E3_443D_B2DD_4FFD220746C9, 14944800);
pub const VULKAN_ID: PluginId = PluginId::new(0x09A11C3B_918B_4E7A_9EB5_54E6366BC06F, 524519);
pub const D3D12_ID: PluginId = PluginId::new(0x78F2B9CE_F3F9_4B8A_A562_6E4A58B08A0A, 2369500);

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PluginId {
    pub uid: Uid,
    crc24: u32,
}

impl PluginId {
    const fn new(digits: u128, crc24: u32) -> Self {
        Self {
            uid: Uid::new(digits),
            crc24,
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Version {
    major: u32,
    minor: u32,
    build: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32, build: u32) -> Self {
        Self {
            major,
            minor,
            build,
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Luid {
    low_part: c_ulong,
    high_part: c_long,
}

impl From<u64> for Luid {
    fn from(luid: u64) -> Self {
        Self {
            low_part: (luid as u32).into(),
            high_part: ((luid >> 32) as i32).into(),
        }
    }
}

/// NVIDIA's string type.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AbiString {
    data: CStrPtr,
    /// Without the terminating zero.
    length: usize,
}

impl AbiString {
    pub fn new(text: &'static CStr) -> Self {
        Self {
            data: text.as_ptr(),
            length: text.count_bytes(),
        }
    }
}

/// NVIDIA's vector type, as it holds `InterfaceInfo`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct InterfaceVector {
    data: *const InterfaceInfo,
    length: usize,
    capacity: usize,
}

impl InterfaceVector {
    pub fn new(items: &'static [InterfaceInfo]) -> Self {
        Self {
            data: items.as_ptr(),
            length: items.len(),
            capacity: items.len(),
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct VaeTiling {
    pub enabled: u8,
    pub temporal_tiling: u8,
    pub tile_size_x: i32,
    pub tile_size_y: i32,
    pub target_overlap: f32,
    pub relative_size_x: f32,
    pub relative_size_y: f32,
    pub extra_tiling_args: CStrPtr,
}

#[repr(C)]
pub struct VideoFrame {
    pub index: u32,
    pub count: u32,
    pub fps: u32,
    pub image: *const InferenceDataImage,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Progress {
    pub image_index: u32,
    pub stage: u32,
    pub done: u64,
    pub total: u64,
    pub preview: *const InferenceDataImage,
    pub fraction: f32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Texture {
    pub data: *const u8,
    pub size_in_bytes: usize,
    pub mip_levels: u32,
    pub format: u32,
    pub is_srgb: u8,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Lora {
    pub path: CStrPtr,
    pub strength: f32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct DeviceFit {
    pub name: CharArray<16>,
    pub peak_bytes: u64,
    pub budget_bytes: u64,
}

/// A zero-terminated `char[N]`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CharArray<const N: usize>([u8; N]);

impl<const N: usize> CharArray<N> {
    pub const EMPTY: Self = Self([0; N]);

    /// Holds as many of the characters of `text` as fit.
    pub fn truncated(text: &str) -> Self {
        let length = text.floor_char_boundary(N - 1);
        let mut bytes = [0; N];
        bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
        Self(bytes)
    }
}

impl<const N: usize> Default for CharArray<N> {
    fn default() -> Self {
        Self::EMPTY
    }
}

pub type Message = CharArray<1024>;

pub type Context = InferenceExecutionContext;

pub type LogCallback = unsafe extern "C" fn(log_type: u32, line: CStrPtr);
pub type Logva = unsafe extern "C" fn(
    level: u32,
    color: i32,
    file: CStrPtr,
    line: i32,
    function: CStrPtr,
    log_type: i32,
    tag: CStrPtr,
    format: CStrPtr,
    ...
);
type ResultCallback = unsafe extern "C" fn(
    context: *const Context,
    state: ExecutionState,
    user_data: Handle,
) -> ExecutionState;
pub type FrameCallback = unsafe extern "C" fn(frame: *const VideoFrame, user_data: Handle) -> u8;
pub type ProgressCallback =
    unsafe extern "C" fn(progress: *const Progress, user_data: Handle) -> u8;

type ContextFn = unsafe extern "C" fn(context: *mut Context) -> ResultCode;
type SignatureFn = extern "C" fn(data: Handle) -> *const InferenceDataDescriptorArray;
type CreateInstanceFn =
    unsafe extern "C" fn(chain: *const Base, out: *mut *const InferenceInstance) -> ResultCode;
type GetCapsFn = unsafe extern "C" fn(out: *mut *const Base, chain: *const Base) -> ResultCode;
type GetResultsFn =
    unsafe extern "C" fn(context: *mut Context, wait: u8, out: *mut ExecutionState) -> ResultCode;
type ReleaseResultsFn =
    unsafe extern "C" fn(context: *mut Context, response: ExecutionState) -> ResultCode;
type GetInterfaceFn = unsafe extern "C" fn(
    plugin: PluginId,
    type_id: *const Uid,
    version: u32,
    path: CStrPtr,
) -> *const Base;
type GetStatusFn = unsafe extern "C" fn(
    instance: *const InferenceInstance,
    out: *mut RushlightStatus,
) -> ResultCode;
type SetMaxVramFn =
    unsafe extern "C" fn(instance: *const InferenceInstance, max_vram: CStrPtr) -> ResultCode;
type FitFn = unsafe extern "C" fn(
    plugin: PluginId,
    chain: *const Base,
    query: *mut RushlightFit,
) -> ResultCode;

type CudaReportFn = unsafe extern "C" fn(address: u64, size: usize, user_context: Handle);
type CudaMallocFn = unsafe extern "C" fn(
    out: *mut u64,
    size: usize,
    device: i32,
    managed: u8,
    hip: u8,
    user_context: Handle,
) -> i32;
type VulkanAllocateFn =
    unsafe extern "C" fn(device: Handle, size: u64, memory_type_index: u32, out: *mut u64) -> i32;
pub type VulkanFreeFn = unsafe extern "C" fn(device: Handle, memory: u64);
type CreateResourceFn = unsafe extern "C" fn(
    device: Handle,
    heap_properties: *const c_void,
    heap_flags: i32,
    description: *const c_void,
    initial_state: i32,
    clear_value: *const c_void,
    user_context: Handle,
) -> Handle;

typed! {
    Preferences(0x1CA10965_BF8E_432B_8DA1_6716D879FB14, 1) {
        show_console: u8,
        log_level: u32 = LOG_LEVEL_DEFAULT,
        utf8_paths_to_plugins: Handle,
        num_paths_to_plugins: u32,
        utf8_path_to_logs_and_data: CStrPtr,
        log_message_callback: Option<LogCallback>,
    }

    AdapterSpec(0x14F70C3F_9D6A_41E8_ABB2_9D15F7F83E5C, 1) {
        id: Luid,
        vendor: u32,
        dedicated_memory_in_mb: usize,
        driver_version: Version,
        architecture: u32,
    }

    PluginSpec(0xF997FBB5_9862_482E_929C_ADF8974E3645, 2) {
        id: PluginId,
        plugin_name: CStrPtr,
        plugin_version: Version,
        plugin_api: Version,
        required_os_version: Version,
        required_adapter_driver_version: Version,
        required_adapter_vendor: u32,
        required_adapter_architecture: u32,
        status: u32,
        [2] supported_interfaces: *const Uid,
        [2] num_supported_interfaces: usize,
    }

    PluginAndSystemInformation(0xEAFD9312_13FA_4DBD_9C05_1B43FD797F74, 1) {
        num_detected_plugins: usize,
        detected_plugins: *const *const PluginSpec,
        num_detected_adapters: usize,
        detected_adapters: *const *const AdapterSpec,
        os_version: Version,
        flags: u64,
    }

    CpuData(0xA8197FE3_FC9B_4730_BC85_CB9F755C111C, 1) {
        buffer: *mut u8,
        size_in_bytes: usize,
    }

    InferenceDataText(0x15F34B49_63D3_4AE2_AF75_3DD37772DCB9, 1) {
        utf8_text: *const Base,
    }

    InferenceDataImage(0x05F87A5D_6F13_4DDF_B011_3B14CD35ECC9, 1) {
        bytes: *const Base,
        h: i32,
        w: i32,
        c: i32,
    }

    InferenceDataSlot(0xA3560575_F9F7_4FBF_A382_22D6448C9D52, 1) {
        key: CStrPtr,
        data: *const Base,
    }

    InferenceDataSlotArray(0x10FD9ADB_794E_4873_ACCD_AD8BD2AC00BF, 1) {
        count: usize,
        items: *const InferenceDataSlot,
    }

    InferenceDataDescriptor(0xA3C2792B_8EA3_4079_B6D8_EC2591332C2E, 1) {
        key: CStrPtr,
        data_type: Uid,
        optional: u8,
        data_allocator: u32 = 1,
    }

    InferenceDataDescriptorArray(0x30116404_792F_4099_B248_FD82B7AC67AE, 1) {
        count: usize,
        items: *const InferenceDataDescriptor,
    }

    InferenceExecutionContext(0x75B12C0B_5D88_48B0_8E52_D2E8B4684EDA, 1) {
        instance: *const InferenceInstance,
        inputs: *const InferenceDataSlotArray,
        callback: Option<ResultCallback>,
        runtime_parameters: *const Base,
        callback_user_data: Handle,
        outputs: *const InferenceDataSlotArray,
    }

    InferenceInstance(0xAD9DC29C_0A89_4A4E_B900_A7183B48336E, 3) {
        data: Handle,
        get_feature_id: Option<extern "C" fn(Handle) -> PluginId>,
        get_input_signature: Option<SignatureFn>,
        get_output_signature: Option<SignatureFn>,
        evaluate: Option<ContextFn>,
        [2] evaluate_async: Option<ContextFn>,
        [3] cancel_async_evaluation: Option<ContextFn>,
    }

    InferenceInterface(0xF0038A35_EEC2_4230_811D_58C9498671BC, 1) {
        create_instance: Option<CreateInstanceFn>,
        destroy_instance: Option<extern "C" fn(*const InferenceInstance) -> ResultCode>,
        get_caps_and_requirements: Option<GetCapsFn>,
    }

    IPolledInferenceInterface(0x203A2E67_9EA2_47FC_B932_7A3965E608D4, 1) {
        get_results: Option<GetResultsFn>,
        release_results: Option<ReleaseResultsFn>,
    }

    CommonCreationParameters(0xCC8CAD78_95F0_41B0_AD9C_5D6995988B23, 2) {
        num_threads: i32 = 1,
        vram_budget_mb: usize = usize::MAX,
        model_guid: CStrPtr,
        utf8_path_to_models: CStrPtr,
        utf8_path_to_additional_models: CStrPtr,
        [2] model_card_json: CStrPtr,
    }

    CommonCapabilitiesAndRequirements(0x1213844E_E53B_4C46_A303_741789060B3C, 2) {
        num_supported_models: usize,
        supported_model_guids: *const CStrPtr,
        supported_model_names: *const CStrPtr,
        model_memory_budget_mb: *const usize,
        supported_backends: u32,
        [2] model_flags: *const u32,
    }

    CudaParameters(0xFAB2BD3F_8A3E_41AB_88DE_D6CB2B65C554, 2) {
        r#impl: u32,
        device: i32,
        context: Handle,
        stream: Handle,
        [2] malloc_report_callback: Option<CudaReportFn>,
        [2] malloc_report_user_context: Handle,
        [2] free_report_callback: Option<CudaReportFn>,
        [2] free_report_user_context: Handle,
        [2] malloc_callback: Option<CudaMallocFn>,
        [2] malloc_user_context: Handle,
        [2] free_callback: Option<unsafe extern "C" fn(u64, Handle) -> i32>,
        [2] free_user_context: Handle,
    }

    VulkanParameters(0xAAA3C04F_96A5_4878_910E_3F3FAB4409E6, 2) {
        physical_device: Handle,
        device: Handle,
        instance: Handle,
        queue: Handle,
        [2] queue_compute: Handle,
        [2] queue_transfer: Handle,
        [2] allocate_memory_callback: Option<VulkanAllocateFn>,
        [2] free_memory_callback: Option<VulkanFreeFn>,
        [2] allocate_user_context: Handle,
        [2] free_user_context: Handle,
    }

    D3D12Parameters(0x957FF4D8_BF82_4FE4_B133_4C44764F2F77, 3) {
        device: Handle,
        queue: Handle,
        [2] queue_compute: Handle,
        [2] queue_copy: Handle,
        [2] create_committed_resource_callback: Option<CreateResourceFn>,
        [2] destroy_resource_callback: Option<unsafe extern "C" fn(Handle, Handle)>,
        [2] create_user_context: Handle,
        [2] destroy_user_context: Handle,
        [3] flags: u64,
    }

    IHWICommon(0x425CE80B_397A_4FA3_B5BC_C6D17EEB5A26, 1) {
        set_mode: Option<extern "C" fn(u32) -> u32>,
        get_mode: Option<unsafe extern "C" fn(*mut u32) -> u32>,
    }

    IHWICuda(0x68E08679_28C6_400C_B9E9_8E8FDBB6426B, 3) {
        context_for_d3d12: Option<unsafe extern "C" fn(*const Base, *mut usize) -> u32>,
        release_context: Option<unsafe extern "C" fn(usize) -> u32>,
        [2] apply_scheduling_mode: Option<unsafe extern "C" fn(*mut Handle, usize) -> u32>,
        [3] context_for_vulkan: Option<unsafe extern "C" fn(*const Base, *mut usize) -> u32>,
    }

    InterfaceInfo(0x1D599C9D_CDFC_4DB9_97A5_80F817211C1C, 1) {
        uid: Uid,
        version: u32,
    }

    PluginInfo(0x53FAF63E_8B92_477C_94B5_B60B4B9DBF48, 2) {
        id: PluginId,
        plugin_version: Version,
        plugin_api: Version,
        min_os: Version,
        min_driver: Version,
        min_gpu_arch: u32,
        required_vendor: u32,
        description: AbiString,
        author: AbiString,
        build: AbiString,
        interfaces: InterfaceVector,
        [2] min_system_flags: u64,
    }

    IFramework(0x0F688505_89E4_45FF_84E8_D08380592BD0, 1) {
        add_interface: Option<unsafe extern "C" fn(PluginId, *const Base, u32) -> u8>,
        get_interface: Option<GetInterfaceFn>,
        release_interface: Option<unsafe extern "C" fn(PluginId, *const Uid) -> u8>,
    }

    ILog(0x8FFD0CA2_62A0_4F4A_8840_E27E3FF4F75F, 2) {
        logva: Option<Logva>,
    }

    SDCreationParameters(0x00CAAB86_E4BE_48A5_8146_427E2D9E8B64, 1) {
        width: i32 = 512,
        height: i32 = 512,
        n_threads: i32 = 1,
        flash_attention: u8 = 1,
        max_vram: CStrPtr,
        backend: CStrPtr,
        params_backend: CStrPtr,
        stream_layers: u8,
        eager_load: u8,
        enable_mmap: u8 = 1,
        vae_tiling: VaeTiling,
    }

    SDRuntimeParameters(0x9521794B_B878_4E3D_89F2_887D2A123230, 1) {
        strength: f32 = 0.6,
        steps: i32 = 4,
        cfg_scale: f32 = 1.0,
        seed: i64 = -1,
        clip_skip: i32 = 1,
        sample_method: i32 = -1,
        scheduler: i32 = -1,
        batch_count: i32 = 1,
    }

    RushlightRuntimeParameters(0x6E1B0C52_7D3A_4F19_A8C4_52D90B7E31F6, 2) {
        literal_prompts: u8,
        previews: u8,
        progress_callback: Option<ProgressCallback>,
        progress_user_data: Handle,
        loras: *const Lora,
        num_loras: usize,
        mask: *const Base,
        control_image: *const Base,
        control_strength: f32 = 0.9,
        circular_x: u8,
        circular_y: u8,
        [2] variation_seed: i64 = -1,
        [2] variation_strength: f32,
        [2] mask_blur: f32,
        [2] invert_mask: u8,
        [2] only_masked: u8,
        [2] mask_padding: u32,
        [2] outpaint: [u32; 4],
        [2] fast: u8,
    }

    RushlightLoadParameters(0x4F93C1B7_6E08_42DA_91C5_D7280B6FA34E, 1) {
        progress_callback: Option<ProgressCallback>,
        progress_user_data: Handle,
    }

    RushlightFrameParameters(0x3C7F52A1_94BE_4D06_8E2B_A15D7C40F983, 1) {
        ticked: u8,
        slice_microseconds: u32,
        frame_microseconds: u32,
    }

    RushlightQueueParameters(0xB84D19E7_2A63_4C58_9F0D_6E37C1A5B204, 1) {
        queue_family: i32 = -1,
        lock_queue: Option<unsafe extern "C" fn(u8, Handle)>,
        lock_queue_user_data: Handle,
    }

    RushlightTextureParameters(0x59E2A8C3_D017_4B7A_B346_08F9E21C7D5E, 2) {
        utf8_output_folder: CStrPtr,
        size: u32,
        preset: u32,
        format: u32,
        circular_x: u8 = 1,
        circular_y: u8 = 1,
        [2] utf8_name: CStrPtr,
        [2] packing: u32,
    }

    RushlightMaterial(0x7B5D3E90_41C6_4A2F_9D78_E3061AB4C5F2, 2) {
        width: u32,
        height: u32,
        height_scale: f32,
        picture: *const u8,
        albedo: *const u8,
        normal: *const u8,
        roughness: *const u8,
        metallic: *const u8,
        occlusion: *const u8,
        height_map: *const u16,
        albedo_texture: Texture,
        normal_texture: Texture,
        packed_texture: Texture,
        height_texture: Texture,
        [2] seed: i64,
        [2] variation_seed: i64,
        [2] utf8_files: *const CStrPtr,
        [2] num_files: usize,
    }

    RushlightVideoParameters(0x8A41D6F2_35C9_4E70_9B18_C2E57A04D3B9, 1) {
        frames: u32,
        fps: u32,
        looping: u8,
        end_image: *const Base,
        frame_callback: Option<FrameCallback>,
        frame_user_data: Handle,
    }

    RushlightVideo(0xC25A7E14_B9D3_4867_A40E_5F83D16C92B7, 1) {
        width: u32,
        height: u32,
        fps: u32,
        num_frames: u32,
        frames: *const *const u8,
        seed: i64,
    }

    RushlightStatus(0x1E6D84A9_53F2_4C0B_87B3_E94A2C05D861, 1) {
        state: u32,
        image_index: u32,
        stage: u32,
        fraction: f32,
        seed: i64,
        variation_seed: i64 = -1,
        result: u32,
        message: Message,
    }

    IRushlight(0x97B0F36C_0A4E_4D95_BE62_71C8F53D4A09, 1) {
        tick: Option<extern "C" fn(*const InferenceInstance, u32) -> ResultCode>,
        get_status: Option<GetStatusFn>,
        get_last_error: Option<extern "C" fn() -> CStrPtr>,
        set_max_vram: Option<SetMaxVramFn>,
        fit: Option<FitFn>,
    }

    RushlightFit(0xD1067B4F_8C25_49E3_A7D1_3B90F46E2C88, 1) {
        mode: u32,
        cfg_scale: f32 = 1.0,
        devices: CStrPtr,
        fits: u8,
        stream_layers: u8,
        temporal_tiling: u8,
        vae_tile_size: u32,
        backend: CharArray<256>,
        params_backend: CharArray<256>,
        num_devices: u32,
        devices_used: [DeviceFit; 16],
    }
}
