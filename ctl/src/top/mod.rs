//! `blockctl top`: what each staged volume and each pool's disk did between two scrapes of the agent's metrics.

mod sample;
mod stats;
mod view;

use std::time::{Duration, Instant};

use console::Term;

use self::stats::Scrape;
use crate::agent::Agent;
use crate::error::Result;
use crate::output;

pub struct Options {
    pub json: bool,
    pub only_disks: bool,
    pub interval: Duration,
    pub count: Option<u64>,
}

pub async fn run(agent: &Agent, Options { json, only_disks, interval, count }: Options) -> Result {
    let read = async || agent.metrics().await.map(|text| (Scrape::parse(&text), Instant::now()));
    let screen = Some(Term::stdout()).filter(|term| term.is_term() && !json);
    let (mut before, mut then) = read().await?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        tokio::time::sleep(interval).await;
        let (scrape, now) = read().await?;
        let (volumes, disks) = scrape.since(&before, now - then);
        let tables =
            || view::tables(Some(&volumes[..]).filter(|_| !only_disks), &disks, scrape.is_traced);
        let lines = match &screen {
            _ if json => {
                let rows = if only_disks { &disks } else { &volumes };
                vec![output::json_line(&output::json::list(rows, view::json))]
            }
            None => [tables(), vec![String::new()]].concat(),
            Some(screen) => {
                screen.clear_screen()?;
                view::fit_to_screen(tables(), screen.size())
            }
        };
        output::lines(&lines)?;
        (before, then) = (scrape, now);
    }
    Ok(())
}
