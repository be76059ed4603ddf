//! `blockctl top`: what each staged volume did between two scrapes of the agent's metrics.

mod sample;
mod stats;
mod view;

use std::time::{Duration, Instant};

use console::Term;

use self::stats::Scrape;
use crate::agent::Agent;
use crate::error::Result;
use crate::output;

pub async fn run(agent: &Agent, json: bool, interval: Duration, count: Option<u64>) -> Result {
    let read = async || agent.metrics().await.map(|text| (Scrape::parse(&text), Instant::now()));
    let screen = Some(Term::stdout()).filter(|term| term.is_term() && !json);
    let (mut before, mut then) = read().await?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        tokio::time::sleep(interval).await;
        let (scrape, now) = read().await?;
        let volumes = scrape.since(&before, now - then);
        let lines = match &screen {
            _ if json => vec![output::json_line(&output::json::list(&volumes, view::json))],
            None => [view::table(&volumes, scrape.is_traced), vec![String::new()]].concat(),
            Some(screen) => {
                screen.clear_screen()?;
                view::fit_to_screen(view::table(&volumes, scrape.is_traced), screen.size())
            }
        };
        output::lines(&lines)?;
        (before, then) = (scrape, now);
    }
    Ok(())
}
