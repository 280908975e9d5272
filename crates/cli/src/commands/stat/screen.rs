//! The live view: all streams above, and the chosen one with its peers below.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use anyhow::Result;
use ndwire_transport::{PeerStats, StreamEnd, StreamStats};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line as Text, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap};
use ratatui::{DefaultTerminal, Frame};

use super::columns::{self, HEADINGS, Line, size};
use crate::output::{counted, printable};
use crate::signals;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const GAP: u16 = 2;
const WIDEST_COLUMN: usize = 40;
const PEERS_SHOWN: usize = 8;

pub fn show(every: Duration) -> Result<()> {
    let outcome = ratatui::try_init().map_err(Into::into).and_then(|it| watch(it, every));
    // The terminal may have gone.
    let _ = ratatui::try_restore();
    outcome
}

fn watch(mut terminal: DefaultTerminal, every: Duration) -> Result<()> {
    let mut table = TableState::new();
    loop {
        let (processes, surveyed_at) = (super::survey()?, Instant::now());
        let lines = columns::lines(&processes);
        while surveyed_at.elapsed() < every.max(SHORTEST_INTERVAL) {
            terminal.draw(|frame| draw(frame, &lines, &mut table))?;
            if signals::is_interrupted() {
                return Ok(());
            }
            let event = event::poll(SHORTEST_INTERVAL)?.then(event::read).transpose()?;
            let Some(Event::Key(key)) = event else { continue };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Down | KeyCode::Char('j') => table.select_next(),
                KeyCode::Up | KeyCode::Char('k') => table.select_previous(),
                KeyCode::Home => table.select_first(),
                KeyCode::End => table.select_last(),
                _ => {}
            }
        }
    }
}

fn draw(frame: &mut Frame<'_>, lines: &[Line<'_>], table: &mut TableState) {
    let chosen = table.selected().unwrap_or(0).min(lines.len().saturating_sub(1));
    table.select(Some(chosen));
    let peers = lines.get(chosen).and_then(|it| it.stream).map_or(0, |it| it.peers.len());
    let heights = [5 + peers.min(PEERS_SHOWN) as u16, 1].map(Constraint::Length);
    let [above, below, last] =
        Layout::vertical([Constraint::Min(3), heights[0], heights[1]]).areas(frame.area());
    let keys = format!("{}   ↑↓ choose   q quit", counted(lines.len(), "stream"));
    frame.render_widget(keys.dim(), last);
    match lines.get(chosen) {
        Some(line) => {
            frame.render_stateful_widget(streams(lines, above.width), above, table);
            draw_details(frame, line, below);
        }
        None => frame.render_widget(columns::NO_STREAMS, above),
    }
}

fn streams<'a>(lines: &'a [Line<'_>], width: u16) -> Table<'a> {
    let mut left = width + GAP;
    let widths = columns::widths(lines).into_iter().zip(HEADINGS).map_while(|(wanted, heading)| {
        let room = left.checked_sub(GAP).filter(|&room| room >= heading.len() as u16)?;
        let width = if heading == "COMMAND" { room } else { wanted.min(WIDEST_COLUMN) as u16 };
        left = room.checked_sub(width)?;
        Some(width)
    });
    let row = |cells: [&'a str; HEADINGS.len()]| {
        Row::new(cells.into_iter().zip(HEADINGS).map(|(cell, heading)| {
            if columns::is_text(heading) {
                Text::raw(cell)
            } else {
                Text::raw(cell).right_aligned()
            }
        }))
    };
    let rows = lines.iter().map(|line| {
        let row = row(line.cells.each_ref().map(String::as_str));
        match line.stream {
            None => row.red(),
            Some(stream) if stream.peers.is_empty() => row.dim(),
            Some(stream) if is_stuck(stream) => row.yellow(),
            Some(_) => row,
        }
    });
    Table::new(rows, widths)
        .header(row(HEADINGS).bold())
        .column_spacing(GAP)
        .row_highlight_style(Style::new().reversed())
}

fn is_stuck(stream: &StreamStats) -> bool {
    stream.messages_per_s == 0.0 && stream.peers.iter().any(|peer| peer.behind_bytes > 0)
}

fn draw_details(frame: &mut Frame<'_>, line: &Line<'_>, area: Rect) {
    let title = format!("{}: {} ", line.process.pid, columns::command(line.process));
    let block = Block::new().borders(Borders::TOP).title(title.bold());
    let [totals, peers] =
        Layout::vertical([Constraint::Length(3), Constraint::Fill(1)]).areas(block.inner(area));
    frame.render_widget(block, area);
    let Some(stream) = line.stream else {
        return frame.render_widget("It does not answer. It may be stopped.", totals);
    };
    frame.render_widget(Paragraph::new(describe(stream)).wrap(Wrap { trim: true }), totals);

    let mut slowest_first = Vec::from_iter(&stream.peers);
    slowest_first.sort_by_key(|peer| Reverse(peer.behind_bytes));
    let kind = if stream.end == StreamEnd::Publication { "SUBSCRIBER" } else { "PUBLISHER" };
    let header = Row::new([kind, "POSITION", "BEHIND", "WINDOW", "ROUND TRIP"]).bold();
    let rows = slowest_first.into_iter().take(PEERS_SHOWN).map(describe_peer);
    frame.render_widget(Table::new(rows, [30, 14, 10, 10, 10]).header(header), peers);
}

fn describe(stream: &StreamStats) -> Vec<Text<'static>> {
    let (messages, bytes) = (counted(stream.messages as usize, "message"), size(stream.bytes));
    let StreamStats { back_pressured, naks, slowdowns, skipped, .. } = stream;
    let totals = match stream.end {
        StreamEnd::Publication => format!(
            "sent {messages}, {bytes}; {back_pressured} held back; {naks} NAKs, {} repaired, \
             {slowdowns} slowdowns",
            size(stream.repaired_bytes)
        ),
        StreamEnd::Subscription => format!(
            "received {messages}, {bytes}; {skipped} skipped; {naks} NAKs, {} not repaired",
            size(stream.unrepaired_bytes)
        ),
    };
    let drops =
        columns::drops(stream).into_iter().map(|(cause, it)| format!("{it} dropped as {cause}"));
    let other = stream.other_stream.map(|it| format!("a peer had stream {it}"));
    let troubles = drops.chain(other).chain(stream.socket_error.as_deref().map(printable));
    vec![totals.into(), Span::raw(Vec::from_iter(troubles).join("; ")).yellow().into()]
}

fn describe_peer(peer: &PeerStats) -> Row<'static> {
    Row::new([
        printable(&peer.address) + if peer.is_latest { " (latest)" } else { "" },
        peer.position.to_string(),
        size(peer.behind_bytes),
        size(peer.window_bytes),
        peer.round_trip_us.map_or("-".to_owned(), |it| format!("{it:.0} us")),
    ])
}
