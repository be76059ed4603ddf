//! Shows names, ids and paths so that two that differ look different.
//!
//! A plain word is shown as it is. Anything else is in double quotes, inside which a backslash
//! always starts an escape.

use std::collections::HashMap;
use std::iter::once;

use unicode_normalization::char::{canonical_combining_class, is_combining_mark};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc, is_nfc_quick};
use unicode_security::skeleton;

use super::is_printable;

const BRAILLE_BLANK: char = '\u{2800}';

/// An id or a path. Empty text stays empty, as it means that there is none.
pub fn word(text: &str) -> String {
    let quoted = always(text);
    let is_plain = quoted.len() == text.len() + 2 && !text.contains([' ', ',']) && text != "-";
    if is_plain { text.to_owned() } else { quoted }
}

/// The name of a volume or a snapshot, which must not pass for an id.
pub fn name(text: &str) -> String {
    let digest = text.strip_prefix("pool-").or(text.strip_prefix("snap-"));
    let is_like_id =
        digest.is_some_and(|it| it.len() == 20 && it.bytes().all(|byte| byte.is_ascii_hexdigit()));
    if is_like_id { always(text) } else { word(text) }
}

/// In quotes, even if it is plain.
pub fn always(text: &str) -> String {
    // Text that is not in the composed form looks like the text that is.
    let is_composed = is_nfc(text);
    let (mut quoted, mut last_shown) = (String::from('"'), None);
    for c in text.chars() {
        let is_clear = !matches!(c, '"' | '\\')
            && is_visible(c)
            && (is_composed || !may_compose(c))
            && (!is_combining_mark(c) || last_shown.is_some_and(|base| mark_shows(base, c)));
        if is_clear {
            quoted.push(c);
        } else {
            quoted.extend(c.escape_default());
        }
        last_shown = is_clear.then_some(c);
    }
    quoted + "\""
}

fn is_visible(c: char) -> bool {
    // A skeleton leaves out what Unicode says to draw as nothing, such as variation selectors.
    is_printable(c) && c != BRAILLE_BLANK && skeleton(c.encode_utf8(&mut [0; 4])).next().is_some()
}

fn may_compose(c: char) -> bool {
    canonical_combining_class(c) != 0 || is_nfc_quick(once(c)) != IsNormalized::Yes
}

/// A terminal draws a repeated accent on top of the first.
fn mark_shows(base: char, mark: char) -> bool {
    base != ' ' && once(base).nfd().all(|part| part != mark)
}

/// Takes a column of what `word` or `name` returned. Where two cells differ only by letters that
/// look alike, such as Latin and Cyrillic `a`, it escapes what is not ASCII in both.
pub fn tell_apart(column: impl Iterator<Item = String>) -> Vec<String> {
    let cells: Vec<(String, String)> = column.map(|it| (skeleton(&it).collect(), it)).collect();
    // For each look, the one text that has it, or `None` if several do.
    let mut texts = HashMap::new();
    for (look, text) in &cells {
        texts.entry(look).or_insert(Some(text)).take_if(|other| *other != text);
    }
    let show = |(look, text): &(String, String)| match texts[look] {
        None if !text.is_ascii() => to_ascii(text),
        _ => text.clone(),
    };
    cells.iter().map(show).collect()
}

fn to_ascii(cell: &str) -> String {
    let escape =
        |c: char| if c.is_ascii() { c.to_string() } else { c.escape_unicode().to_string() };
    let escaped: String = cell.chars().map(escape).collect();
    if cell.starts_with('"') { escaped } else { format!("\"{escaped}\"") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ordinary_name_in_any_script_is_shown_as_it_is() {
        let names = "data pvc-0a1b snap-1 it's données データ 데이터 हिन्दी ข้อมูลที่ ресурс Việt ẹ́ 💾";
        for text in names.split(' ') {
            assert_eq!(name(text), text);
        }
        assert_eq!(name("mes données"), "\"mes données\"");
    }

    #[test]
    fn a_name_that_could_pass_for_another_is_quoted_and_escaped() {
        let cases = [
            ("a ", "a "),
            (" ", " "),
            ("-", "-"),
            ("a,b", "a,b"),
            ("pool-0123456789abcdef0123", "pool-0123456789abcdef0123"),
            ("a\tb", r"a\tb"),
            (r"a\tb", r"a\\tb"),
            ("\"a \"", r#"\"a \""#),
            ("a\u{a0}b", r"a\u{a0}b"),
            ("a\u{200b}\u{202e}", r"a\u{200b}\u{202e}"),
            ("a\u{fe0f}\u{3164}\u{34f}\u{2800}", r"a\u{fe0f}\u{3164}\u{34f}\u{2800}"),
            ("cafe\u{301} データ", r"cafe\u{301} データ"),
            ("é\u{301}", r"é\u{301}"),
            ("\u{301}a", r"\u{301}a"),
            ("\u{212a}", r"\u{212a}"),
            ("\u{1100}\u{1161}", "\u{1100}\\u{1161}"),
        ];
        for (text, shown) in cases {
            assert_eq!(name(text), format!("\"{shown}\""));
        }
    }

    #[test]
    fn letters_that_look_alike_are_escaped_only_where_two_cells_would_be_confused() {
        let names = ["data", "d\u{430}ta", "a b", "\u{430} b", "ресурс", "ресурс", "rn", "m"];
        let shown = [
            "data",
            r#""d\u{430}ta""#,
            r#""a b""#,
            r#""\u{430} b""#,
            "ресурс",
            "ресурс",
            "rn",
            "m",
        ];
        assert_eq!(tell_apart(names.into_iter().map(name)), shown);
    }

    #[test]
    fn no_two_short_names_of_awkward_characters_look_alike() {
        let alphabet = "et-\"\\ \t\u{a0}é\u{301}\u{200d}\u{fe0f}\u{435}";
        let mut names = vec![String::new()];
        for _ in 0..3 {
            let longer =
                names.iter().flat_map(|it| alphabet.chars().map(move |c| format!("{it}{c}")));
            names = once(String::new()).chain(longer).collect();
        }
        let mut seen = HashMap::new();
        for (text, shown) in names.iter().zip(tell_apart(names.iter().map(|it| name(it)))) {
            let look: String = skeleton(shown.trim()).collect();
            assert_eq!(seen.insert(look, text), None, "{text:?}");
        }
        assert!(seen.len() > 2000);
    }
}
