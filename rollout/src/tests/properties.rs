//! Anything may happen, in any order. The simulation checks each action, and afterwards all must settle.

use proptest::prelude::*;
use proptest::sample::select;

use super::sim::{BROKEN, Sim, revision};
use crate::backend::Selector;
use crate::plan::Wish;
use crate::request::Options;
use crate::view::Health;

#[derive(Clone, Debug)]
enum Happening {
    Ask(Wish, Options),
    Template(&'static str),
    SetImage(&'static str),
    Flip(&'static str),
    Overlap(&'static str),
    Clear,
    Freeze(&'static str),
    Thaw(&'static str),
    Kill(&'static str),
    Busy(&'static str),
    Unreachable(Option<&'static str>),
    Crash,
}

fn happening() -> impl Strategy<Value = Happening> {
    let colour = || select(vec!["blue", "green"]);
    let version = || select(vec!["v1", "v2", "v3", BROKEN]);
    let wish = prop_oneof![
        Just(Wish::Switch { colour: None }),
        Just(Wish::Rollback),
        (1..6u64).prop_map(|id| Wish::Cancel { id }),
        (version(), any::<bool>())
            .prop_map(|(id, no_switch)| Wish::Upgrade { revision: revision(id), no_switch }),
    ];
    let options =
        (any::<bool>(), select(vec![0, 3000]), 0..20_000u64).prop_map(|(force, overlap, timeout)| Options {
            force,
            overlap_ms: Some(overlap),
            timeout_ms: Some(timeout),
            ..Options::default()
        });
    prop_oneof![
        4 => (wish, options).prop_map(|(wish, options)| Happening::Ask(wish, options)),
        2 => version().prop_map(Happening::Template),
        1 => version().prop_map(Happening::SetImage),
        1 => colour().prop_map(Happening::Flip),
        1 => colour().prop_map(Happening::Overlap),
        1 => Just(Happening::Clear),
        1 => colour().prop_map(Happening::Freeze),
        2 => colour().prop_map(Happening::Thaw),
        1 => colour().prop_map(Happening::Kill),
        2 => colour().prop_map(Happening::Busy),
        1 => prop::option::of(colour()).prop_map(Happening::Unreachable),
        1 => Just(Happening::Crash),
    ]
}

fn apply(sim: &mut Sim, happening: Happening) {
    match happening {
        Happening::Ask(wish, options) => drop(sim.ask(wish, options)),
        Happening::Template(id) => sim.view.world.template = Some(revision(id)),
        Happening::SetImage(id) => {
            let standby = if sim.view.active() == Some("green") { "blue" } else { "green" };
            sim.set_revision(standby, revision(id));
        }
        Happening::Flip(colour) => sim.select(Selector::Colour(colour.into())),
        Happening::Overlap(colour) => sim.select(Selector::Overlap { to: colour.into() }),
        Happening::Clear => sim.select(Selector::Cleared),
        Happening::Freeze(colour) => sim.freeze(colour),
        Happening::Thaw(colour) => sim.set_health(colour, &Health::Up),
        Happening::Kill(colour) => sim.view.world.servers.retain(|server| server.colour != colour),
        Happening::Busy(colour) => {
            let working: Vec<_> = sim.view.working(colour).map(|server| server.name.clone()).collect();
            working.iter().for_each(|server| sim.status(server).empty = false);
        }
        Happening::Unreachable(colour) => sim.unreachable = colour,
        Happening::Crash => sim.crash_before_acting = true,
    }
}

proptest! {
    #![proptest_config(super::seeded())]

    #[test]
    fn every_action_is_safe_and_a_good_template_wins_in_the_end(
        replicas in 1..3usize,
        story in prop::collection::vec((happening(), 0..8usize), 0..30),
    ) {
        let mut sim = Sim::running(replicas);
        for (happening, turns) in story {
            apply(&mut sim, happening);
            sim.run(turns);
        }
        sim.unreachable = None;
        for contact in sim.view.contacts.values_mut() {
            contact.health = Health::Up;
            contact.status.as_mut().unwrap().empty = true;
        }
        sim.view.world.template = Some(revision("last"));
        sim.run(120);
        let active = sim.view.active().unwrap();
        prop_assert!(sim.view.runs(active, &revision("last")), "{}: {}", sim.state(), sim.waiting);
        prop_assert_eq!((sim.view.unready(active), &sim.record.operation, sim.retired()), (None, &None, vec![]));
        prop_assert_eq!(sim.count("Started"), sim.count("Finished") + sim.count("Failed"));
    }
}
