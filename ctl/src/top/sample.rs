//! One line of Prometheus's text format, as the agent writes it.

#[derive(Debug, PartialEq)]
pub struct Sample<'a> {
    pub name: &'a str,
    labels: Vec<(&'a str, String)>,
    pub value: f64,
}

impl<'a> Sample<'a> {
    /// `None` for a comment, or anything else that is no sample.
    pub fn parse(line: &'a str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ').filter(|_| !line.starts_with('#'))?;
        let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
        let mut labels = Vec::new();
        while rest != "}" {
            let (key, quoted) = rest.trim_start_matches(',').split_once("=\"")?;
            let (mut text, mut letters) = (String::new(), quoted.chars());
            loop {
                text.push(match letters.next()? {
                    '"' => break,
                    '\\' => letters.next().map(|next| if next == 'n' { '\n' } else { next })?,
                    letter => letter,
                });
            }
            labels.push((key, text));
            rest = letters.as_str();
        }
        Some(Self { name, labels, value: value.parse().ok()? })
    }

    /// Empty if it has none, as in Prometheus.
    pub fn label(&self, key: &str) -> &str {
        self.labels.iter().find(|(name, _)| *name == key).map_or("", |(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_may_hold_anything() {
        let sample = Sample::parse(r#"info{name="a\",b=\"} 2\n\\é",id="x"} 1.5"#).unwrap();
        assert_eq!((sample.name, sample.value), ("info", 1.5));
        assert_eq!(["name", "id", "b"].map(|it| sample.label(it)), ["a\",b=\"} 2\n\\é", "x", ""]);
        assert_eq!(Sample::parse("up 1").unwrap().value, 1.0);
        for line in ["", "# HELP up 1", "up", "up{a=\"b 1", "up{a} 1", "up{a=\"b\" 1", "up one"] {
            assert_eq!(Sample::parse(line), None, "{line}");
        }
    }
}
