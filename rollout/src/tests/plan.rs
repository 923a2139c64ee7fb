use std::time::Duration;

use super::sim::{BROKEN, Sim, revision};
use crate::backend::{Action, Selector};
use crate::plan::{self, Wish};
use crate::record::{Phase, Record};
use crate::request::Options;
use crate::status::Event;
use crate::view::Health;

const SWITCH: Wish = Wish::Switch { colour: None };

fn upgrade(id: &str) -> Wish {
    Wish::Upgrade { revision: revision(id), no_switch: false }
}

fn plain() -> Options {
    Options::default()
}

#[test]
fn a_changed_template_is_an_upgrade_and_an_unchanged_one_is_nothing() {
    let mut sim = Sim::running(2);
    let blue = sim.names("blue");
    sim.view.world.template = Some(revision("v2"));
    sim.run(20);
    assert_eq!((sim.state().as_str(), sim.names("blue")), ("blue:v1 green:v2 -> green", blue));
    let settled = (sim.record.clone(), sim.events.len());
    sim.run(200);
    assert_eq!((sim.record.clone(), sim.events.len()), settled);
}

#[test]
fn a_command_stands_until_the_template_next_changes() {
    let mut sim = Sim::running(1);
    assert!(sim.carry_out(upgrade("hotfix"), plain()).succeeded);
    sim.run(100);
    assert_eq!(sim.state(), "blue:v1 green:hotfix -> green");
    sim.policy.auto_switch = false;
    sim.view.world.template = Some(revision("v2"));
    sim.run(100);
    assert_eq!(sim.state(), "blue:v2 green:hotfix -> green");
}

#[test]
fn busy_servers_are_retired_and_go_once_empty() {
    let mut sim = Sim::running(2);
    let busy = [sim.names("green").remove(0), sim.names("blue").remove(1)];
    for (server, version) in busy.iter().zip(["v2", "v3"]) {
        sim.status(server).empty = false;
        assert!(sim.carry_out(upgrade(version), plain()).succeeded);
    }
    sim.run(5000);
    assert_eq!((sim.retired().len(), sim.shed.len()), (2, 0));
    sim.status(&busy[0]).empty = true;
    sim.run(1);
    assert_eq!(sim.retired(), [busy[1].clone()]);

    sim.policy.max_retired_age = Some(Duration::from_secs(60));
    sim.run(20);
    assert_eq!(sim.shed, [busy[1].clone()]);
}

#[test]
fn a_closed_gate_names_what_it_lacks_and_only_an_override_passes_it() {
    for options in [Options { force: true, ..plain() }, Options { allow_missing: Some(1), ..plain() }] {
        let mut sim = Sim::running(1);
        sim.unreachable = Some("green");
        let outcome = sim.carry_out(SWITCH, plain());
        assert!(outcome.message.contains("https://web.t.test (agent web-host)"), "{outcome:?}");
        assert_eq!((outcome.succeeded, sim.view.active(), sim.count("Stuck")), (false, Some("blue"), 1));
        assert!(sim.carry_out(SWITCH, options).succeeded);
    }
}

#[test]
fn a_dry_run_tells_whether_it_is_blocked_and_changes_nothing() {
    let mut sim = Sim::running(1);
    let before = sim.record.clone();
    for unreachable in [None, Some("green")] {
        sim.unreachable = unreachable;
        sim.run(1);
        let reply = sim.ask(SWITCH, Options { dry_run: true, ..plain() }).unwrap();
        assert_eq!((reply.id, reply.blocked, &sim.record), (None, unreachable.is_some(), &before));
    }
}

#[test]
fn force_does_not_flip_to_a_dead_colour() {
    let mut sim = Sim::running(1);
    sim.freeze("green");
    assert!(!sim.carry_out(SWITCH, Options { force: true, ..plain() }).succeeded);
}

#[test]
fn a_version_that_does_not_start_says_why_and_the_standby_is_mended() {
    let mut sim = Sim::running(1);
    let green = sim.names("green").remove(0);
    sim.status(&green).empty = false;
    let outcome = sim.carry_out(upgrade(BROKEN), plain());
    assert!(!outcome.succeeded && outcome.message.contains("ImagePullBackOff"), "{outcome:?}");
    sim.run(5);
    assert!(sim.state() == "blue:v1 green:v1 -> blue" && sim.view.works("green"), "{}", sim.state());
}

#[test]
fn putting_the_template_back_ends_a_stuck_upgrade() {
    let mut sim = Sim::running(1);
    sim.view.world.template = Some(revision(BROKEN));
    sim.run(2000);
    assert!(sim.waiting.contains("ImagePullBackOff") && sim.count("Stuck") == 1, "{}", sim.waiting);
    sim.view.world.template = Some(revision("v1"));
    sim.run(5);
    assert_eq!((sim.state().as_str(), sim.record.operation), ("blue:v1 green:v1 -> blue", None));
}

#[test]
fn a_first_install_that_never_ran_is_mended_on_both_colours() {
    let mut sim = Sim::uninstalled(1);
    sim.view.world.template = Some(revision(BROKEN));
    sim.run(100);
    sim.view.world.template = Some(revision("v1"));
    sim.run(30);
    assert_eq!((sim.state().as_str(), sim.record.previous), ("blue:v1 green:v1 -> green", None));
}

#[test]
fn rollback_is_a_flip_while_the_standby_has_the_version_and_a_roll_after() {
    let mut sim = Sim::running(1);
    assert!(sim.ask(Wish::Rollback, plain()).unwrap_err().contains("no previous version"));
    let blue = sim.names("blue");
    sim.carry_out(upgrade("v2"), plain());
    assert!(sim.carry_out(Wish::Rollback, plain()).succeeded);
    assert_eq!((sim.state().as_str(), sim.names("blue")), ("blue:v1 green:v2 -> blue", blue));

    sim.carry_out(Wish::Upgrade { revision: revision("v3"), no_switch: true }, plain());
    assert!(sim.carry_out(Wish::Rollback, plain()).succeeded);
    assert_eq!(sim.state(), "blue:v1 green:v2 -> green");
}

#[test]
fn failover_needs_a_dead_colour_and_a_working_one_and_does_not_flip_back() {
    let mut sim = Sim::running(1);
    for (blue, green) in [(Health::Unsure, Health::Up), (Health::Unreadable("401".into()), Health::Up)] {
        sim.set_health("blue", &blue);
        sim.set_health("green", &green);
        sim.run(100);
    }
    sim.freeze("blue");
    sim.set_health("green", &Health::Unsure);
    sim.run(100);
    assert_eq!(sim.view.active(), Some("blue"));
    sim.set_health("green", &Health::Up);
    sim.run(1);
    assert_eq!(sim.view.active(), Some("green"));
    sim.set_health("blue", &Health::Up);
    sim.run(100);
    assert_eq!(
        (sim.view.active(), sim.count(Event::FAILOVER), sim.count(Event::SWITCHED)),
        (Some("green"), 1, 0)
    );
}

#[test]
fn the_standby_starting_first_is_no_failover() {
    let mut sim = Sim::running(1);
    sim.view.booting = Some(Duration::ZERO);
    sim.freeze("blue");
    sim.run(10);
    assert_eq!(sim.view.active(), Some("blue"));
    sim.run(60);
    assert_eq!(sim.view.active(), Some("green"));
}

#[test]
fn failover_does_not_wait_for_an_upgrade_at_a_closed_gate() {
    let mut sim = Sim::running(1);
    sim.unreachable = Some("green");
    sim.ask(upgrade("v2"), plain()).unwrap();
    sim.run(20);
    assert_eq!(sim.record.operation.as_ref().unwrap().phase, Phase::Gate);
    sim.freeze("blue");
    sim.run(1);
    assert_eq!(sim.state(), "blue:v1 green:v2 -> green");
}

#[test]
fn a_flip_that_does_not_take_effect_is_undone() {
    let mut sim = Sim::running(1);
    sim.stuck_on = Some("blue".into());
    let outcome = sim.carry_out(upgrade("v2"), plain());
    assert!(!outcome.succeeded && outcome.message.contains("did not reach green"), "{outcome:?}");
    assert_eq!((sim.view.active(), sim.retired().len(), &sim.record.previous), (Some("blue"), 0, &None));
}

#[test]
fn a_standby_that_still_gets_the_traffic_is_not_touched() {
    let mut sim = Sim::running(1);
    sim.stuck_on = Some("blue".into());
    sim.select(Selector::Colour("green".into()));
    sim.run(1);
    let outcome = sim.carry_out(upgrade("v2"), plain());
    assert!(outcome.message.contains("still gets the traffic"), "{outcome:?}");
    assert_eq!(sim.state(), "blue:v1 green:v1 -> green");
}

#[test]
fn changes_by_hand_are_followed_and_a_cleared_selector_is_restored() {
    let mut sim = Sim::running(1);
    sim.set_revision("green", revision("by-hand"));
    sim.run(5);
    sim.select(Selector::Colour("green".into()));
    sim.run(50);
    for forget in [false, true] {
        sim.select(Selector::Cleared);
        if forget {
            sim.record = Record { template: sim.record.template.clone(), ..Record::default() };
        }
        sim.run(1);
        assert_eq!(sim.state(), "blue:v1 green:by-hand -> green");
    }
    assert_eq!(sim.count(Event::SWITCHED), 1);
}

#[test]
fn an_overlap_lasts_its_time_unless_the_new_colour_dies() {
    for (dies, end) in [(false, "green"), (true, "blue")] {
        let mut sim = Sim::running(1);
        sim.ask(SWITCH, Options { overlap_ms: Some(20_000), ..plain() }).unwrap();
        sim.run(39);
        assert_eq!(sim.state(), "blue:v1 green:v1 -> both");
        assert!(sim.ask(upgrade("v2"), plain()).unwrap_err().contains("already moving"));
        if dies {
            sim.freeze("green");
        }
        sim.run(10);
        assert_eq!(sim.view.world.selector, Selector::Colour(end.into()));
        assert_eq!(sim.record.outcomes.last().unwrap().succeeded, !dies);
    }
}

#[test]
fn a_template_that_changes_just_as_an_overlap_begins_waits_for_it() {
    let mut sim = Sim::running(1);
    sim.ask(SWITCH, Options { overlap_ms: Some(3000), ..plain() }).unwrap();
    sim.run(1);
    sim.view.world.template = Some(revision("v2"));
    sim.run(40);
    assert_eq!((sim.state().as_str(), sim.count("Finished")), ("blue:v2 green:v1 -> blue", 2));
}

#[test]
fn failover_to_a_leftover_server_fails_the_upgrade_and_spares_the_other_colour() {
    let mut sim = Sim::running(1);
    sim.view.world.template = Some(revision(BROKEN));
    sim.run(10);
    sim.freeze("blue");
    sim.view.world.colours[0].problem = Some("it exited".into());
    sim.run(20);
    assert_eq!((sim.state().as_str(), sim.count("Failed")), ("blue:v1 green:broken -> green", 1));
}

#[test]
fn a_new_leader_fails_over_at_once_to_a_standby_that_has_long_run() {
    let mut sim = Sim::running(1);
    sim.run(100);
    sim.view.booting = Some(Duration::ZERO);
    sim.view.world.servers.retain(|server| server.colour != "blue");
    sim.run(1);
    assert_eq!(sim.view.active(), Some("green"));
}

#[test]
fn a_switch_does_not_throw_away_a_version_that_is_starting() {
    let mut sim = Sim::running(1);
    (sim.policy.auto_switch, sim.unreachable) = (false, Some("green"));
    sim.view.world.template = Some(revision("v2"));
    sim.run(1);
    assert!(sim.ask(SWITCH, plain()).unwrap_err().contains("still starting v2"));
    sim.run(10);
    assert!(sim.carry_out(SWITCH, Options { force: true, ..plain() }).succeeded);
    assert_eq!((sim.state().as_str(), sim.count("Failed")), ("blue:v1 green:v2 -> green", 0));
}

#[test]
fn a_changed_policy_reaches_a_templates_upgrade_that_is_under_way() {
    for (auto_switch, end) in [(true, "green"), (false, "blue")] {
        let mut sim = Sim::running(1);
        sim.unreachable = Some("green");
        sim.view.world.template = Some(revision("v2"));
        sim.run(50);
        (sim.policy.allow_missing, sim.policy.auto_switch) = (1, auto_switch);
        sim.run(10);
        assert_eq!((sim.view.active(), sim.count("Finished")), (Some(end), 1));
    }
}

#[test]
fn an_overlap_goes_back_on_request_or_if_the_new_colour_stays_in_doubt() {
    for wish in [Some(Wish::Rollback), Some(Wish::Cancel { id: 1 }), None] {
        let mut sim = Sim::running(1);
        sim.ask(SWITCH, Options { overlap_ms: Some(20_000), ..plain() }).unwrap();
        sim.run(5);
        if let Some(wish) = wish {
            sim.ask(wish, plain()).unwrap();
            sim.run(2);
        } else {
            sim.set_health("green", &Health::Unreadable("401".into()));
            sim.run(90);
        }
        assert_eq!((sim.state().as_str(), sim.count("Failed")), ("blue:v1 green:v1 -> blue", 1));
    }
}

#[test]
fn a_rejected_version_leaves_the_standby_but_one_that_only_lacks_tunnels_stays() {
    for (end, green) in [("rollback", "v1"), ("cancel", "v1"), ("settings", "v1"), ("timeout", "v2")] {
        let mut sim = Sim::running(1);
        sim.unreachable = Some("green");
        sim.ask(upgrade("v2"), Options { timeout_ms: Some(20_000), ..plain() }).unwrap();
        sim.run(10);
        let server = sim.names("green").remove(0);
        match end {
            "rollback" => drop(sim.ask(Wish::Rollback, plain())),
            "cancel" => drop(sim.ask(Wish::Cancel { id: 1 }, plain())),
            "settings" => sim.status(&server).public_url = "https://typo.test".into(),
            _ => {}
        }
        sim.run(50);
        assert_eq!(sim.state(), format!("blue:v1 green:{green} -> blue"), "{end}");
    }
}

#[test]
fn a_reconciler_killed_at_any_turn_carries_on() {
    for turn in 0..15 {
        let mut sim = Sim::running(2);
        sim.view.world.template = Some(revision("v2"));
        sim.run(turn);
        sim.crash_before_acting = true;
        sim.run(1);
        (sim.view.now, sim.view.probe) = (sim.view.now + Duration::from_secs(300), None);
        sim.run(20);
        assert_eq!((sim.state().as_str(), sim.count("Finished")), ("blue:v1 green:v2 -> green", 1), "{turn}");
    }
}

#[test]
fn a_supervisor_that_cannot_be_replaced_fails_the_upgrade_once() {
    let mut sim = Sim::running(1);
    sim.view.world.own_revision = Some("v1".into());
    sim.ask(upgrade("v2"), plain()).unwrap();
    while sim.record.operation.as_ref().unwrap().phase != Phase::Adopt {
        sim.crash_before_acting = sim.view.active() == Some("green");
        sim.run(1);
    }
    let adopt = Action::Adopt { revision: revision("v2") };
    plan::failed(&mut sim.record, &sim.view, &sim.policy, &adopt, "no room");
    sim.run(10);
    assert!(sim.record.outcomes.last().unwrap().message.contains("no room"));
    assert_eq!(sim.view.world.own_revision.unwrap(), "v1");
}

#[test]
fn a_record_from_a_later_release_is_read() {
    let text =
        r#"{"active":"green","new":1,"operation":{"id":3,"kind":"canary","phase":"soak","to":"blue"}}"#;
    let record: Record = serde_json::from_str(text).unwrap();
    assert_eq!((record.active.unwrap().as_str(), record.operation.unwrap().phase), ("green", Phase::Roll));
}
