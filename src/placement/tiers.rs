//! The placements that the planner tries, the fastest first.

use super::choice::Choice;
use super::machine::Machine;
use super::spec::Params::{self, Cpu, Device, Disk};
use super::spec::Wishes;
use crate::plan::{Module, Workload};

/// Devices for the denoiser, the text encoders and the VAE. A ControlNet goes with the denoiser.
type Spread = [Vec<usize>; 3];
/// Parameters for the same three, and whether they are streamed.
type Keeping = ([Params; 3], bool);

const RESIDENT: Keeping = ([Device; 3], false);
const TIME_SHARED: Keeping = ([Disk; 3], false);
const STREAMED: [Keeping; 4] =
    [([Cpu, Disk, Device], true), ([Disk, Disk, Device], true), ([Cpu, Disk, Disk], true), ([Disk; 3], true)];
/// Text encoders are needed briefly, so their pages go back to the system even when RAM is plentiful.
const ON_CPU: [Keeping; 3] = [([Cpu, Disk, Cpu], false), TIME_SHARED, ([Disk; 3], true)];

/// `budgets` are the slots', and decide which cards are tried first for a second module.
pub(super) fn candidates(machine: &Machine, wishes: &Wishes, workload: &Workload, budgets: &[u64]) -> Vec<Choice> {
    let mut cards: Vec<usize> = (1..machine.slots.len()).collect();
    let (first, all): (Vec<Spread>, _) =
        (cards.first().map(|&card| std::array::from_fn(|_| vec![card])).into_iter().collect(), cards.clone());
    cards.sort_by_key(|&card| std::cmp::Reverse(budgets[card]));
    cards.truncate(3);
    // Three modules use at most three cards. The denoiser gets the roomiest, and the fewest cards are used.
    let count = cards.len();
    let mut spread: Vec<Spread> =
        (0..count.pow(3)).map(|n| [n / count / count, n / count % count, n % count].map(|i| vec![cards[i]])).collect();
    spread.sort_by_key(|spread| spread.iter().collect::<std::collections::HashSet<_>>().len());
    let over = |len: usize| {
        [
            [all[..len].to_vec(), vec![cards[0]], vec![cards[0]]],
            [all[..len].to_vec(), all[..len].to_vec(), vec![cards[0]]],
        ]
    };
    let split: Vec<Spread> = (2..=all.len()).flat_map(over).collect();
    // The modules that lose least by it go to the CPU first.
    let moved = |card: &usize| {
        [[1, 0, 1], [1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0]]
            .map(|stays| stays.map(|stays| vec![stays * card]))
    };
    let partly: Vec<Spread> = cards.iter().take(1).flat_map(moved).collect();
    let (roomiest, only_cpu) = (&spread[..count.min(1)], [std::array::from_fn(|_| vec![0])]);

    let variants = workload.variants.len();
    let (whole, tiled, any) = (0..1, 1..variants.min(2), 0..variants);
    let falling = [&[RESIDENT, TIME_SHARED][..], &STREAMED].concat();
    let mut tiers: Vec<(u8, &[Spread], &[Keeping], _)> = vec![
        (1, &first, &[RESIDENT], whole.clone()),
        (2, &spread, &[RESIDENT], whole.clone()),
        (3, &spread, &[RESIDENT], tiled.clone()),
        (4, &spread, &[TIME_SHARED], whole),
        (5, &spread, &[TIME_SHARED], tiled),
        (6, &split, &[RESIDENT, TIME_SHARED], 0..variants.min(2)),
        (7, roomiest, &STREAMED, any.clone()),
    ];
    tiers.extend(partly.chunks(1).map(|spread| (8, spread, &falling[..], any.clone())));
    tiers.push((8, &only_cpu, &ON_CPU, any));

    let mut choices = Vec::new();
    for (tier, spreads, keepings, variants) in tiers {
        for (variant, keeping) in variants.flat_map(|variant| keepings.iter().map(move |keeping| (variant, keeping))) {
            choices.extend(
                spreads.iter().map(|spread| granted(machine, wishes, workload, (tier, variant), spread, *keeping)),
            );
        }
    }
    choices
}

/// A candidate, with the user's wishes in place of its own.
fn granted(
    machine: &Machine,
    wishes: &Wishes,
    workload: &Workload,
    (tier, variant): (u8, usize),
    spread: &Spread,
    (params, streams): Keeping,
) -> Choice {
    let streams = wishes.streams || (streams && wishes.params.iter().all(Option::is_none));
    let mut choice = Choice { tier, devices: Default::default(), params: [Device; 4], streams, variant };
    for (module, like) in [0, 1, 2, 0].into_iter().enumerate() {
        let wished = wishes.backend[module]
            .as_ref()
            .map(|names| names.iter().filter_map(|&name| machine.slot_of(name)).collect());
        let drawn = machine
            .surface
            .filter(|_| workload.surface_bytes > 0 && module == Module::Vae as usize)
            .map(|slot| vec![slot]);
        choice.devices[module] = wished
            .or(drawn)
            .unwrap_or_else(|| if module == like { &spread[like] } else { &choice.devices[like] }.clone());
        let own = match params[like] {
            _ if module != like => choice.params[like],
            Device if wishes.streams && module != Module::Vae as usize => Disk,
            Device if choice.devices[module] == [0] && module == Module::Text as usize => Disk,
            own => own,
        };
        // The flags cannot keep one module on the CPU unstreamed while others stream.
        choice.params[module] = match wishes.params[module].unwrap_or(own) {
            Device if choice.devices[module] == [0] => Cpu,
            params => params,
        };
    }
    choice
}
