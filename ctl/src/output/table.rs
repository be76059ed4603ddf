//! Aligned columns.

use console::{Alignment, measure_text_width, pad_str};

use super::escape;

/// The first row is usually the heading. An empty cell shows as `-`, so that awk can count columns.
pub fn align<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let cell = |text: String| if text.is_empty() { "-".to_owned() } else { escape(&text) };
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(cell)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths);
        let padded = cells.map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn with_heading<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    align([heading.map(str::to_owned)].into_iter().chain(rows))
}

/// A label and a value on each line. Empty values are left out.
pub fn key_values<'a>(key_values: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let known = key_values.into_iter().filter(|(_, value)| !value.is_empty());
    align(known.map(|(label, value)| [format!("{label}:"), value]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_their_width_on_screen() {
        let rows = [["データ", "1"], ["a\tb", ""]].map(|row| row.map(str::to_owned));
        assert_eq!(with_heading(["NAME", "N"], rows), ["NAME    N", "データ  1", r"a\tb    -"]);
    }
}
