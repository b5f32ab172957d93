//! Windows' own account of a GPU's memory, whichever API reaches the GPU.
#![allow(unsafe_code, reason = "calls to DXGI")]

use windows::Win32::Foundation::LUID;
use windows::Win32::Graphics::Dxgi::{
    CreateDXGIFactory1, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, IDXGIAdapter3, IDXGIFactory4,
};

use super::hardware::MemoryInfo;

/// What is left of this process's budget, past which Windows pages the GPU's memory out to RAM.
pub(super) fn memory(luid: u64) -> Option<MemoryInfo> {
    let luid = LUID {
        LowPart: luid as u32,
        HighPart: (luid >> 32) as i32,
    };
    let mut info = Default::default();
    // SAFETY: the adapter is only queried, and the output is valid.
    let description = unsafe {
        let factory: IDXGIFactory4 = CreateDXGIFactory1().ok()?;
        let adapter: IDXGIAdapter3 = factory.EnumAdapterByLuid(luid).ok()?;
        adapter
            .QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &mut info)
            .ok()?;
        adapter.GetDesc1().ok()?
    };
    Some(MemoryInfo {
        free: info.Budget.saturating_sub(info.CurrentUsage),
        // An integrated GPU's budget is mostly RAM.
        total: info.Budget.max(description.DedicatedVideoMemory as u64),
        is_guess: false,
    })
}
