//! AUTOMATIC1111's prompts that change between steps: `[from:to:when]`, `[to:when]` and `[a|b]`.

use std::ops::Range;

use crate::error::{Error, Result};

/// A step of sampling.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    /// Counted from 0.
    pub index: usize,
    /// The steps of its pass.
    pub count: usize,
    /// In a second pass, the steps of the first.
    pub first_pass_count: Option<usize>,
}

/// The time at which a prompt changes.
#[derive(Clone, Copy)]
enum When {
    /// A number with a point. The second pass runs from 1 to 2.
    Fraction(f64),
    /// A whole number. The second pass's steps follow the first's.
    Steps(f64),
}

impl When {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let is_number = text
            .chars()
            .all(|c| c.is_ascii_digit() || "+-.".contains(c));
        let number = text.parse().ok().filter(|_| is_number)?;
        Some(if text.contains('.') {
            Self::Fraction(number)
        } else {
            Self::Steps(number)
        })
    }

    fn has_come(self, step: Step) -> bool {
        let steps_before = match (self, step.first_pass_count) {
            (Self::Fraction(fraction), None) => fraction * step.count as f64,
            (Self::Fraction(fraction), Some(_)) => (fraction - 1.0) * step.count as f64,
            (Self::Steps(steps), earlier) => steps - earlier.unwrap_or(0) as f64,
        };
        step.index as f64 >= steps_before.floor()
    }
}

/// A pair of square brackets, of whose options each step takes one.
struct Group {
    whole: Range<usize>,
    options: Vec<Range<usize>>,
    /// When the second option replaces the first. Without it, they alternate.
    when: Option<When>,
}

impl Group {
    /// `separators` are the positions of the colons and bars that are directly within it. `None` if
    /// the brackets only weight their text.
    fn parse(text: &str, whole: Range<usize>, separators: &[usize]) -> Result<Option<Self>> {
        let starts = [whole.start].into_iter().chain(separators.iter().copied());
        let ends = separators.iter().copied().chain([whole.end - 1]);
        let mut options: Vec<_> = starts
            .zip(ends)
            .map(|(start, end)| start + 1..end)
            .collect();
        let bars = separators
            .iter()
            .filter(|&&at| text[at..].starts_with('|'))
            .count();
        let colons = separators.len() - bars;
        let last = &text[options[separators.len()].clone()];
        let when = if colons > 0 { When::parse(last) } else { None };
        match (bars, colons, when) {
            (0, _, None) => return Ok(None),
            (_, 0, _) => {}
            (0, 1, Some(_)) => options = vec![whole.start..whole.start, options.swap_remove(0)],
            (0, 2, Some(_)) => options.truncate(2),
            _ => {
                let problem = format!(
                    "{} is neither [from:to:when] nor [a|b]: put a backslash before plain brackets",
                    &text[whole]
                );
                return Err(Error::setting("prompt", problem));
            }
        }
        Ok(Some(Self {
            whole,
            options,
            when,
        }))
    }

    fn option_at(&self, step: Step) -> &Range<usize> {
        match self.when {
            Some(when) => &self.options[usize::from(when.has_come(step))],
            None => &self.options[step.index % self.options.len()],
        }
    }
}

/// A bracket that is not closed yet.
struct OpenBracket {
    position: usize,
    is_square: bool,
    separators: Vec<usize>,
}

/// A prompt, and where it changes.
pub(crate) struct ScheduledText<'a> {
    text: &'a str,
    groups: Vec<Group>,
}

impl<'a> ScheduledText<'a> {
    /// A text that never changes, whatever its brackets.
    pub fn constant(text: &'a str) -> Self {
        Self {
            text,
            groups: Vec::new(),
        }
    }

    pub fn parse(text: &'a str) -> Result<Self> {
        let mut groups = Vec::new();
        let mut open: Vec<OpenBracket> = Vec::new();
        let mut chars = text.char_indices();
        while let Some((position, c)) = chars.next() {
            match c {
                '\\' => drop(chars.next()),
                '(' | '[' => open.push(OpenBracket {
                    position,
                    is_square: c == '[',
                    separators: Vec::new(),
                }),
                ')' => drop(open.pop_if(|bracket| !bracket.is_square)),
                ']' => {
                    // Round brackets that were left open within it end with it.
                    while open.pop_if(|bracket| !bracket.is_square).is_some() {}
                    if let Some(bracket) = open.pop() {
                        let whole = bracket.position..position + 1;
                        groups.extend(Group::parse(text, whole, &bracket.separators)?);
                    }
                }
                ':' | '|' => {
                    if let Some(bracket) = open.last_mut() {
                        bracket.separators.push(position);
                    }
                }
                _ => {}
            }
        }
        Ok(Self { text, groups })
    }

    pub fn is_constant(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn at(&self, step: Step) -> String {
        let mut removed = Vec::new();
        for group in &self.groups {
            let kept = group.option_at(step);
            removed.push(group.whole.start..kept.start);
            removed.push(kept.end..group.whole.end);
        }
        removed.sort_by_key(|range| range.start);
        let mut text = String::new();
        let mut position = 0;
        for range in removed {
            text.push_str(&self.text[position..position.max(range.start)]);
            position = position.max(range.end);
        }
        text + &self.text[position..]
    }
}
