//! A material's name, and the forms that it takes in file names.

const MAX_PROMPT_WORDS: usize = 5;
/// At four bytes each, they leave room for a suffix in a file name of 255.
const MAX_CHARS: usize = 48;

/// Only letters and digits get into its words, so no name can be a path.
#[derive(Clone, Debug)]
pub(crate) struct Name {
    /// There is at least one.
    words: Vec<String>,
    /// Whether the user chose it.
    pub is_given: bool,
}

fn words_of(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| !word.is_empty())
}

impl Name {
    fn from_words<'a>(words: impl Iterator<Item = &'a str>, is_given: bool) -> Option<Self> {
        let mut room = MAX_CHARS;
        let mut kept = Vec::new();
        for word in words {
            if room == 0 {
                break;
            }
            let word: String = word.chars().take(room).collect();
            room = room.saturating_sub(word.chars().count() + 1);
            kept.push(word);
        }
        (!kept.is_empty()).then_some(Self {
            words: kept,
            is_given,
        })
    }

    /// `None` if the text has no letter or digit.
    pub fn given(text: &str) -> Option<Self> {
        Self::from_words(words_of(text), true)
    }

    /// The first words of the first of `texts` that has any.
    pub fn derived<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let first_words = |text| Self::from_words(words_of(text).take(MAX_PROMPT_WORDS), false);
        texts.into_iter().find_map(first_words).unwrap_or(Self {
            words: vec!["material".into()],
            is_given: false,
        })
    }

    /// `red brick wall`
    pub fn text(&self) -> String {
        self.words.join(" ")
    }

    /// `red_brick_wall`
    pub fn snake_case(&self) -> String {
        self.words.join("_").to_lowercase()
    }

    /// `RedBrickWall`
    pub fn pascal_case(&self) -> String {
        let mut name = String::new();
        for word in &self.words {
            let mut chars = word.chars();
            name.extend(chars.next().into_iter().flat_map(char::to_uppercase));
            name.extend(chars);
        }
        name
    }

    /// Whether they give the same file name in any convention, on a file system that ignores case.
    pub fn is_like(&self, other: &Self) -> bool {
        self.pascal_case().to_lowercase() == other.pascal_case().to_lowercase()
    }
}
