//! Carrying out the plan: following DNS, starting dials, and announcing URLs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;

use crate::link;
use crate::plan::Source;
use crate::state::{Agent, Board, Event, Phase};

/// Between lookups: just after a link has gone, while a colour is lacking, and with two colours held.
const EAGER: Duration = Duration::from_secs(1);
const LACKING: Duration = Duration::from_secs(4);
const SETTLED: Duration = Duration::from_secs(10);
const EAGER_FOR: Duration = Duration::from_secs(30);
const LEAST_GAP: Duration = Duration::from_millis(100);
/// How long a tunnel's URL is kept back for a server that has not answered its first dial.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) async fn keep(agent: &Arc<Agent>) {
    let mut followers = BTreeMap::new();
    let mut first_answer: Option<Instant> = None;
    loop {
        let now = Instant::now();
        let (urls, wake) = {
            let mut board = agent.board.lock();
            followers.retain(|source, _| board.sources.contains_key(source));
            for source in board.sources.keys() {
                let follow =
                    || AbortOnDropHandle::new(tokio::spawn(follow_dns(agent.clone(), source.clone())));
                followers.entry(source.clone()).or_insert_with(follow);
            }
            let dialling = board.phase < Phase::Parting;
            for target in if dialling { board.plan.due(now) } else { Vec::new() } {
                tokio::spawn(link::run(agent.clone(), target));
            }
            first_answer = first_answer.or((!board.links.is_empty()).then_some(now));
            let patience_ends = first_answer.map(|first| first + PATIENCE).filter(|&end| end > now);
            let is_unsettled = board.plan.has_untried() || board.sources.values().any(|looked_up| !looked_up);
            let urls =
                if is_unsettled && patience_ends.is_some() { Vec::new() } else { new_urls(&mut board) };
            (urls, board.plan.next_due().filter(|_| dialling).into_iter().chain(patience_ends).min())
        };
        urls.iter().for_each(|(name, url)| (agent.on_event)(Event::Url { name, url }));
        let _ = tokio::time::timeout_at(wake.unwrap_or(now + SETTLED).into(), agent.replan.notified()).await;
    }
}

/// The tunnels that every linked server has, under a URL that the user has not seen yet.
fn new_urls(board: &mut Board) -> Vec<(String, String)> {
    let mut news = Vec::new();
    for (id, tunnel) in &mut board.tunnels {
        let urls: Option<Vec<&String>> =
            board.links.values().map(|link| link.answers.get(id)?.as_ref().ok()).collect();
        // While colours disagree, as in the middle of a change of grants, the URL that was shown stands.
        if let Some(urls @ [url, ..]) = urls.as_deref()
            && tunnel.url.as_ref().is_none_or(|shown| !urls.contains(&shown))
        {
            tunnel.url = Some((*url).clone());
            news.push((tunnel.origin.spec.name.to_string(), (*url).clone()));
        }
    }
    news
}

async fn follow_dns(agent: Arc<Agent>, source: Source) {
    let (mut discovery, mut upset) = (agent.dialler.discovery(&source), agent.upset.subscribe());
    let mut last_fault = None;
    loop {
        let began = Instant::now();
        upset.mark_unchanged();
        let early = |endpoint| agent.update(|board| board.plan.add(&source, endpoint, Instant::now()));
        let found = discovery.look(&agent.dialler.resolver, early).await;
        // Behind a proxy or with a plain name, a failed SRV query is nothing to worry anyone with.
        let fault = found.fault.filter(|_| found.endpoints.is_empty() || found.several);
        if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
            tracing::warn!(name = %source.name(), known = found.endpoints.len(), "{fault}; still trying");
        }
        last_fault = fault;
        let colours = agent.update(|board| {
            board.knows_several |= found.several;
            board.plan.list(&source, found.endpoints, Instant::now());
            board.sources.entry(source.clone()).and_modify(|looked_up| *looked_up = true);
            board.plan.live_colours()
        });
        let interval = match colours {
            2.. => SETTLED,
            _ if upset.borrow().elapsed() < EAGER_FOR => EAGER,
            _ => LACKING,
        };
        tokio::time::sleep(LEAST_GAP).await;
        let _ = tokio::time::timeout_at((began + interval).into(), upset.changed()).await;
    }
}
