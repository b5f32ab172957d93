//! The devices that one engine may use, and how much of each.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::candidate::{CPU, DeviceIndex, Placement};
use super::device_id::{DeviceId, DeviceKind};
use super::devices::{DeviceInfo, FoundDevice, default_gpus, find_device, unusable};
use super::options::MachineOptions;
use super::parts::{PartCache, RoutedGraph};
use super::spec::{MemorySpec, PlacementSpec};
use crate::error::{Error, Result};
use crate::exec::cpu::Cpu;
use crate::exec::{DeviceProperties, Executor, ExecutorOptions, Hardware, MemoryInfo, Sizing};
use crate::pace::Scheduling;
use crate::plan::{Graph, Module};
use crate::progress::{Monitor, lock};

/// What is left of every GPU's free memory, whatever its budget, for the driver and the desktop.
const RESERVED_BYTES: u64 = 512 << 20;

pub(super) struct Device {
    pub id: DeviceId,
    pub info: DeviceInfo,
    pub sizing: Arc<dyn Sizing>,
    /// `None` for the CPU, and for another machine's GPU.
    pub hardware: Option<Box<dyn Hardware>>,
    pub executor: Mutex<Option<Arc<dyn Executor>>>,
    /// Its group among [`default_gpus`], unless it was named or lent.
    pub group: Option<usize>,
    /// Whether it was chosen automatically and has failed.
    pub is_retired: AtomicBool,
}

impl Device {
    fn new(id: DeviceId, info: DeviceInfo, sizing: Arc<dyn Sizing>) -> Self {
        Self {
            id,
            info,
            sizing,
            hardware: None,
            executor: Mutex::default(),
            group: None,
            is_retired: AtomicBool::new(false),
        }
    }

    pub fn started(&self) -> Option<Arc<dyn Executor>> {
        lock(&self.executor).clone()
    }

    fn held_bytes(&self) -> u64 {
        self.started()
            .map_or(0, |executor| executor.tracker().held())
    }
}

/// What may change while a job runs.
#[derive(Clone, Default)]
pub(super) struct LiveSettings {
    max_vram: MemorySpec,
    /// Counts the changes to `max_vram`.
    pub budget_version: u64,
    pub scheduling: Scheduling,
}

pub(crate) struct Machine {
    pub(super) parts: Mutex<PartCache>,
    /// The CPU, and then the GPUs, of which [`Machine::gpus`] are in use.
    pub(super) devices: Vec<Device>,
    /// Its threads also check and convert weights, whatever runs the graphs.
    pub cpu: Arc<Cpu>,
    pub(super) spec: PlacementSpec,
    pub(super) settings: Mutex<LiveSettings>,
    /// The host's wgpu device.
    pub(super) texture_device: Option<DeviceIndex>,
    /// Whether these are another machine's devices, which can only be planned for.
    is_hypothetical: bool,
    hypothetical_ram: Option<u64>,
    executor_options: ExecutorOptions,
}

fn not_given(setting: &'static str, id: DeviceId) -> Error {
    Error::setting(
        setting,
        format!("{id} is not among the devices that were given"),
    )
}

impl Machine {
    /// A device that is named is never swapped for another. Naming no GPU leaves the choice to
    /// [`default_gpus`].
    pub fn new(options: &MachineOptions, threads: usize) -> Result<Self> {
        let spec = PlacementSpec {
            stream_layers: options.stream_layers,
            sequential_cfg: options.sequential_cfg,
            ..PlacementSpec::parse(&options.backend, &options.params_backend)?
        };
        let cpu = Arc::new(Cpu::new(threads, options.executor.exact)?);
        let cpu_device = Device {
            executor: Mutex::new(Some(cpu.clone())),
            ..Device::new(DeviceId::CPU, DeviceInfo::cpu(), cpu.clone())
        };
        let mut machine = Self {
            parts: Mutex::default(),
            devices: vec![cpu_device],
            cpu,
            spec,
            settings: Mutex::default(),
            texture_device: None,
            is_hypothetical: options.devices.is_some(),
            hypothetical_ram: None,
            executor_options: options.executor.clone(),
        };
        match &options.devices {
            Some(devices) => machine.add_hypothetical_devices(devices)?,
            None => machine.add_real_devices(options)?,
        }
        machine.set_max_vram(&options.max_vram)?;
        Ok(machine)
    }

    fn add_real_devices(&mut self, options: &MachineOptions) -> Result<()> {
        if let Some(found) = options.texture_device()? {
            self.texture_device = Some(self.devices.len());
            self.add(found, None)?;
        }
        for found in options.host_devices()? {
            self.add(found, None)?;
        }
        for id in Vec::from_iter(self.spec.devices()) {
            if self.index_of(id).is_none() {
                self.add(find_device("backend", id)?, None)?;
            }
        }
        if self.devices.len() == 1 && self.spec.leaves_a_device_open() {
            self.add_default_gpus(&MemorySpec::parse("max_vram", &options.max_vram)?);
        }
        let is_cuda = |&gpu: &DeviceIndex| self.devices[gpu].id.kind == DeviceKind::Cuda;
        if options.executor.cublas && !self.gpus().iter().any(is_cuda) {
            tracing::warn!("cuBLASLt has no effect without a CUDA GPU");
        }
        Ok(())
    }

    /// One GPU can have a name in each API. A budget for one of them makes that API the first
    /// choice, since it would not hold through another.
    fn add_default_gpus(&mut self, max_vram: &MemorySpec) {
        let is_named = |found: &FoundDevice| {
            let mut amounts = max_vram.amounts.iter();
            amounts.any(|amount| amount.device == Some(found.id))
        };
        let mut groups = default_gpus();
        groups.sort_by_key(|group| !group.iter().any(is_named));
        for (index, group) in groups.into_iter().enumerate() {
            for found in group {
                if let Err(error) = self.add(found, Some(index)) {
                    tracing::debug!("{error}");
                }
            }
        }
    }

    fn add(
        &mut self,
        FoundDevice { id, hardware }: FoundDevice,
        group: Option<usize>,
    ) -> Result<()> {
        let properties = hardware.properties().map_err(|error| unusable(id, error))?;
        let sizing = hardware.sizing(&self.executor_options);
        self.devices.push(Device {
            hardware: Some(hardware),
            group,
            ..Device::new(id, DeviceInfo::new(id, properties), sizing)
        });
        Ok(())
    }

    fn add_hypothetical_devices(&mut self, text: &str) -> Result<()> {
        for amount in MemorySpec::parse("devices", text)?.amounts {
            match (amount.device, u64::try_from(amount.bytes)) {
                (Some(DeviceId::CPU), Ok(free)) => self.hypothetical_ram = Some(free),
                (Some(id), Ok(free)) if self.index_of(id).is_none() => {
                    let properties = DeviceProperties {
                        memory: MemoryInfo {
                            free,
                            total: free,
                            is_guess: false,
                        },
                        ..DeviceProperties::default()
                    };
                    let sizing = id.kind.typical_sizing(&self.executor_options)?;
                    self.devices
                        .push(Device::new(id, DeviceInfo::new(id, properties), sizing));
                }
                _ => {
                    let problem = "give each device once, with its free GiB, as in cuda0=8,cpu=32";
                    return Err(Error::setting("devices", problem));
                }
            }
        }
        match self.spec.devices().find(|&id| self.index_of(id).is_none()) {
            Some(id) => Err(not_given("backend", id)),
            None => Ok(()),
        }
    }

    pub fn set_max_vram(&self, text: &str) -> Result<()> {
        let max_vram = MemorySpec::parse("max_vram", text)?;
        let gpus = self.gpus();
        let is_in_use = |id| {
            self.index_of(id)
                .is_some_and(|index| index == CPU || gpus.contains(&index))
        };
        for amount in &max_vram.amounts {
            match amount.device {
                Some(id) if is_in_use(id) => continue,
                Some(id) if self.is_hypothetical => return Err(not_given("max_vram", id)),
                Some(id) => drop(find_device("max_vram", id)?),
                None if !gpus.is_empty() => continue,
                None => {}
            }
            tracing::warn!(
                "a budget is given for a GPU that is not in use, and has no effect; cpu=N caps RAM"
            );
        }
        let mut settings = lock(&self.settings);
        settings.max_vram = max_vram;
        settings.budget_version += 1;
        Ok(())
    }

    pub fn set_scheduling(&self, mode: Scheduling) {
        lock(&self.settings).scheduling = mode;
    }

    pub(super) fn index_of(&self, id: DeviceId) -> Option<DeviceIndex> {
        self.devices.iter().position(|device| device.id == id)
    }

    fn main_index(&self) -> DeviceIndex {
        let named = self.spec.backend.get(&Module::DENOISER);
        let first_gpu = self.gpus().first().copied().unwrap_or(CPU);
        named
            .and_then(|ids| self.index_of(ids[0]))
            .unwrap_or(first_gpu)
    }

    /// Where the denoiser runs if it fits.
    pub fn main_device(&self) -> &DeviceInfo {
        &self.devices[self.main_index()].info
    }

    /// Starts the main device, so that its faults show before a model is read.
    pub fn start(&self, monitor: &Monitor) -> Result<()> {
        self.measure_speeds(monitor)?;
        while let Err(error) = self.main_executor() {
            self.give_up(self.main_index(), error)?;
        }
        Ok(())
    }

    pub fn main_executor(&self) -> Result<Arc<dyn Executor>> {
        self.executor(self.main_index())
    }

    pub fn main_sizing(&self) -> &dyn Sizing {
        &*self.devices[self.main_index()].sizing
    }

    pub(super) fn executor(&self, index: DeviceIndex) -> Result<Arc<dyn Executor>> {
        let device = &self.devices[index];
        let mut slot = lock(&device.executor);
        if let Some(executor) = &*slot {
            return Ok(executor.clone());
        }
        let Some(hardware) = &device.hardware else {
            return Err(Error::setting(
                "devices",
                "another machine's can only be planned for",
            ));
        };
        let started = hardware.start(&self.executor_options);
        let executor = started.map_err(|error| unusable(device.id, error))?;
        Ok(slot.insert(executor).clone())
    }

    /// `None` if a part of the graph is past its device's limits.
    pub(super) fn routed(
        &self,
        graph: &Arc<Graph>,
        placement: &Placement,
    ) -> Option<Arc<RoutedGraph>> {
        let sizing = |device: DeviceIndex| &*self.devices[device].sizing;
        lock(&self.parts).get(graph, placement.route(graph), sizing)
    }

    /// The streams that the next job's kernels go to.
    #[cfg(feature = "cuda")]
    pub fn cuda_streams(&self) -> Vec<usize> {
        let started = self.devices.iter().filter_map(Device::started);
        started
            .filter_map(|executor| executor.cuda_stream())
            .collect()
    }

    /// The bytes that each device has for this engine, counting those that it holds there already.
    /// `held_ram` is what it holds beside its executors' memory.
    pub(super) fn free_bytes(&self, held_ram: u64) -> Result<Vec<u64>> {
        let in_ram = self
            .devices
            .iter()
            .filter(|device| device.info.shares_memory);
        let held_ram = held_ram + in_ram.map(Device::held_bytes).sum::<u64>();
        let real_ram = || MemoryInfo::ram().free.saturating_add(held_ram);
        let mut free = vec![self.hypothetical_ram.unwrap_or_else(real_ram)];
        let gpus = self.gpus();
        for (index, device) in self.devices.iter().enumerate().skip(1) {
            free.push(match &device.hardware {
                _ if !gpus.contains(&index) => 0,
                Some(hardware) => {
                    let budget = lock(&self.settings).max_vram.bytes_for(device.id);
                    let memory = hardware.properties()?.memory;
                    memory.available(device.held_bytes(), budget > Some(0))
                }
                None => device.info.free_memory,
            });
        }
        Ok(free)
    }

    pub(super) fn budgets(&self, free_bytes: &[u64]) -> Vec<u64> {
        let max_vram = &lock(&self.settings).max_vram;
        let budget = |(device, &free): (&Device, &u64)| {
            let reserved = if device.id == DeviceId::CPU {
                0
            } else {
                RESERVED_BYTES
            };
            let limit = match max_vram.bytes_for(device.id).unwrap_or(0) {
                bytes @ 1.. => bytes as u64,
                to_leave => free.saturating_sub(to_leave.unsigned_abs()),
            };
            limit.min(free.saturating_sub(reserved))
        };
        self.devices.iter().zip(free_bytes).map(budget).collect()
    }

    pub fn has_ram_budget(&self) -> bool {
        lock(&self.settings)
            .max_vram
            .bytes_for(DeviceId::CPU)
            .is_some_and(|bytes| bytes != 0)
    }
}
