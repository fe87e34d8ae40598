//! Choosing between the CPU and the GPUs.

use std::time::Duration;

use anyhow::Result;
use burn::tensor::{Device, DeviceKind};
use wgpu::{AdapterInfo, DeviceType};

use super::Backend;
use super::occupancy::Card;
use crate::config::DeviceChoice;
use crate::fault::{fault, refuse};

pub struct Chosen {
    pub backend: Backend,
    /// The adapter and its driver; none for the CPU.
    pub adapter: Option<String>,
    pub reason: String,
    /// Free memory on the GPU, where known.
    pub free_bytes: Option<u64>,
    /// Whether there is a GPU, which was left to whoever may be using it.
    pub gpu_is_taken: bool,
    /// A card that was taken because it was idle.
    borrowed: Option<Card>,
}

impl Chosen {
    fn cpu(reason: impl Into<String>) -> Self {
        Self {
            backend: Backend::Cpu,
            adapter: None,
            reason: reason.into(),
            free_bytes: None,
            gpu_is_taken: false,
            borrowed: None,
        }
    }

    /// Calls `give_way` from another thread as soon as another process starts computing on a borrowed GPU.
    pub fn watch_for_others(&mut self, give_way: impl FnOnce() + Send + 'static) {
        let Some(card) = self.borrowed.take() else { return };
        // In a container this process has another id than the driver gives it, so it may count itself, once it has a tensor there.
        super::backend::to_host(self.backend.matrix(vec![0.0], 1) + 1.0);
        let ourselves = card.others().unwrap_or(0).min(1);
        std::thread::spawn(move || {
            while card.others().is_none_or(|count| count <= ourselves) {
                std::thread::sleep(Duration::from_millis(250));
            }
            give_way();
        });
    }
}

fn describe(adapter: &AdapterInfo) -> String {
    format!("{} ({} {})", adapter.name, adapter.driver, adapter.driver_info)
}

/// `beside_trainer` makes doubt count against a GPU. Workers with different `slot`s start from different GPUs.
pub fn choose(choice: DeviceChoice, beside_trainer: bool, slot: usize) -> Result<Chosen> {
    if choice == DeviceChoice::Cpu {
        return Ok(Chosen::cpu("it was asked for"));
    }
    // burn panics if it finds no adapter. They stay open while the kernel is asked who else has them open.
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::VULKAN;
    let opened = burn::tensor::read_sync(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::VULKAN));
    let mut adapters = Vec::new();
    let kinds = [
        (DeviceType::DiscreteGpu, DeviceKind::DiscreteGpu as fn(usize) -> DeviceKind),
        (DeviceType::VirtualGpu, DeviceKind::VirtualGpu),
        (DeviceType::IntegratedGpu, DeviceKind::IntegratedGpu),
        (DeviceType::Cpu, |_| DeviceKind::Cpu),
    ];
    for (device_type, kind) in kinds {
        let of_type = opened.iter().map(wgpu::Adapter::get_info).filter(|info| info.device_type == device_type);
        adapters.extend(of_type.enumerate().map(|(index, info)| (info, kind(index))));
    }
    let take = |(info, kind): &(AdapterInfo, DeviceKind), reason: &str, borrow: bool| {
        let card = Card::at(&info.device_pci_bus_id);
        Chosen {
            backend: Backend::Plain(Device::vulkan(kind.clone())),
            adapter: Some(describe(info)),
            reason: reason.to_owned(),
            free_bytes: card.memory().map(|(_, free)| free),
            gpu_is_taken: false,
            borrowed: borrow.then_some(card),
        }
    };
    if let DeviceChoice::Gpu(index) = choice {
        if adapters.is_empty() {
            refuse!(
                Other,
                "no GPU was found through Vulkan",
                advice = "install its Vulkan driver and loader, or use --device cpu"
            );
        }
        let alike = adapters.iter().filter(|(info, _)| info.device_type == adapters[0].0.device_type).count();
        let listed = || {
            adapters
                .iter()
                .enumerate()
                .map(|(index, (info, _))| format!("gpu:{index} is {}", describe(info)))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let adapter = adapters
            .get(index.unwrap_or(slot % alike))
            .ok_or_else(|| fault!(Usage, "there is no {choice}", advice = "{}", listed()))?;
        return Ok(take(adapter, "it was asked for", false));
    }

    adapters.retain(|(info, _)| info.device_type != DeviceType::Cpu);
    if adapters.is_empty() {
        return Ok(Chosen::cpu("no GPU was found"));
    }
    let first = slot % adapters.len();
    adapters.rotate_left(first);
    let idle: Vec<_> = adapters.iter().map(|(info, _)| Card::at(&info.device_pci_bus_id).is_idle()).collect();
    let with = |state: Option<bool>| idle.iter().position(|&found| found == state).map(|index| &adapters[index]);
    let leave = |reason: String| Chosen { gpu_is_taken: true, ..Chosen::cpu(reason) };
    Ok(match (with(Some(true)), with(None)) {
        (Some(adapter), _) => take(adapter, "no other process is computing on it", true),
        (None, Some(adapter)) if !beside_trainer => take(adapter, "it is not known to be in use", false),
        (None, Some((info, _))) => {
            leave(format!("it cannot be known whether the trainer uses {}; --device gpu takes it anyway", info.name))
        }
        (None, None) => leave("every GPU is in use by another process".into()),
    })
}
