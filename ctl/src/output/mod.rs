//! Output. Names, paths and messages come from users and devices, so all of it is escaped here.

pub mod json;
pub mod names;
pub mod orphans;
pub mod pools;
pub mod quote;
pub mod table;
pub mod text;

use std::io::{self, Write};

/// Whether a terminal shows it as a character, rather than acting on it or hiding it.
fn is_printable(c: char) -> bool {
    // After a letter, since `escape_debug` also escapes a combining mark that starts a string.
    matches!(c, ' '..='~') || format!("a{c}").escape_debug().count() == 2
}

/// One line of text that cannot move the cursor, change colours or turn text around.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_printable(c) { escaped.push(c) } else { escaped.extend(c.escape_default()) }
    }
    escaped
}

pub fn lines(lines: &[String]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    lines.iter().try_for_each(|line| writeln!(stdout, "{}", escape(line)))
}

/// A line on standard error, which leaves standard output to the result.
pub fn note(line: &str) {
    // There is nowhere else to report a failure.
    let _ = writeln!(io::stderr(), "{}", escape(line));
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
}

/// Escapes more than JSON requires, so that it is safe on a terminal too.
pub fn json_line(value: &serde_json::Value) -> String {
    let mut line = String::new();
    for c in value.to_string().chars() {
        if is_printable(c) {
            line.push(c);
        } else {
            line.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_terminal_would_act_on_is_escaped() {
        for text in ["plain \"it's\" a\\b", "données", "データ", "हिन्दी"] {
            assert_eq!(escape(text), text);
        }
        assert_eq!(escape("a\x1b[2J\n\u{9b}\u{202e}"), r"a\u{1b}[2J\n\u{9b}\u{202e}");
    }

    #[test]
    fn json_is_safe_to_show_and_reads_back_the_same() {
        let value = serde_json::json!({"name": "é\x1b\x7f\u{9b}\u{202e}\u{e0001}"});
        let line = json_line(&value);
        assert_eq!(escape(&line), line);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&line).unwrap(), value);
    }
}
