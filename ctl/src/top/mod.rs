//! `blockctl top`: what each staged volume did between two readings of the agent's metrics.

mod load;
mod sample;
mod view;

use std::time::{Duration, Instant};

use console::Term;

use self::load::Reading;
use crate::agent::Agent;
use crate::error::Result;
use crate::show;

pub async fn run(agent: &Agent, json: bool, interval: Duration, count: Option<u64>) -> Result {
    let read = async || agent.metrics().await.map(|text| (Reading::parse(&text), Instant::now()));
    let screen = Some(Term::stdout()).filter(|term| term.is_term() && !json);
    let (mut before, mut then) = read().await?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        tokio::time::sleep(interval).await;
        let (reading, now) = read().await?;
        let loads = reading.since(&before, now - then);
        let lines = match &screen {
            _ if json => vec![show::json_line(&show::json::list(&loads, view::json))],
            None => [view::table(&loads, reading.is_traced), vec![String::new()]].concat(),
            Some(screen) => {
                screen.clear_screen()?;
                view::fit(view::table(&loads, reading.is_traced), screen.size())
            }
        };
        show::lines(&lines)?;
        (before, then) = (reading, now);
    }
    Ok(())
}
