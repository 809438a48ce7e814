//! Rules files: how tensors are cut over ranks and stages, and how to rename, fuse and unfuse them.
//!
//! ```
//! use reslice_core::{Complaint, DType, Tensor};
//! use reslice_plan::rules::Rules;
//!
//! let rules = Rules::parse("[[split]]\nname = '*.down.weight'\ndim = 1", "rules.toml")?;
//! let pieces = vec![Tensor::zeros(DType::BF16, vec![4, 3])?; 2];
//! assert_eq!(rules.join("0.down.weight", &pieces)?.shape(), [4, 6]);
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod layers;
mod parse;
mod pattern;

use std::sync::Arc;

use reslice_core::{Complaint, Error, Notes, Rank, Result, Setting, Tensor, message};
use reslice_layout::cut::Cut;

use crate::edit::Unmatched;
pub use layers::{Placed, StageNames};
pub use pattern::{Fields, Pattern};

/// The content of a rules file. The default has no rules. Cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct Rules(pub(crate) Arc<Tables>);

#[derive(Debug, Default)]
pub(crate) struct Tables {
    grid: Option<Located<Vec<Rank>>>,
    layers: Vec<Located<layers::Layers>>,
    split: Vec<Located<Split>>,
    pub(crate) drop: Vec<Located<Pattern>>,
    pub(crate) unstack: Vec<Located<Unstack>>,
    pub(crate) unfuse: Vec<Located<Unfuse>>,
    pub(crate) fuse: Vec<Located<Fuse>>,
    pub(crate) rename: Vec<Located<Rename>>,
}

#[derive(Debug)]
pub(crate) struct Located<T> {
    /// Such as `rules.toml:12: [[split]]`.
    pub(crate) at: String,
    pub(crate) rule: T,
}

#[derive(Debug)]
struct Split {
    name: Pattern,
    how: How,
    ranks: Option<Vec<Rank>>,
}

#[derive(Debug)]
enum How {
    Whole,
    Along { dim: usize, parts: Vec<u64> },
    OnGrid { cut: Cut, ndim: usize },
}

#[derive(Debug)]
pub(crate) struct Unstack {
    pub(crate) from: Pattern,
    pub(crate) to: Pattern,
    /// The placeholder of `to` that takes the index.
    pub(crate) index: String,
    pub(crate) dim: usize,
}

#[derive(Debug)]
pub(crate) struct Unfuse {
    pub(crate) from: Pattern,
    pub(crate) to: Vec<Pattern>,
    pub(crate) dim: usize,
    pub(crate) sizes: Vec<u64>,
    pub(crate) groups: u64,
}

#[derive(Debug)]
pub(crate) struct Fuse {
    pub(crate) from: Vec<Pattern>,
    pub(crate) to: Pattern,
    pub(crate) dim: usize,
    pub(crate) groups: u64,
}

#[derive(Debug)]
pub(crate) struct Rename {
    pub(crate) from: Pattern,
    pub(crate) to: Pattern,
}

impl Rules {
    /// Parses the text of a rules file, which errors call `file`.
    pub fn parse(text: &str, file: &str) -> Result<Self> {
        parse::tables(text, file).map(|tables| Self(Arc::new(tables)))
    }

    /// Whether there is any `[[split]]`.
    pub fn has_splits(&self) -> bool {
        !self.0.split.is_empty()
    }

    /// Whether there is any `[[layers]]`.
    pub fn has_layers(&self) -> bool {
        !self.0.layers.is_empty()
    }

    /// The number of ranks in `grid`, if there is one.
    pub fn grid_size(&self) -> Option<Rank> {
        self.0.grid.as_ref().map(|grid| grid.rule.iter().product())
    }

    /// How the first `[[split]]` that matches `name` cuts it over `ranks` ranks. `None` if no rule matches.
    ///
    /// One rank holds everything whole, whatever `grid` and `ranks` say.
    pub fn cut(&self, name: &str, ndim: usize, ranks: Rank) -> Result<Option<Cut>> {
        self.find_cut(name, ndim, ranks, true)
    }

    /// The same for a writer, which ignores the rule's `ranks`.
    pub fn cut_for_writing(&self, name: &str, ndim: usize, ranks: Rank) -> Result<Option<Cut>> {
        self.find_cut(name, ndim, ranks, false)
    }

    /// The whole tensor `name`, from each tensor-parallel rank's piece of it. With no rule, the pieces are copies.
    pub fn join(&self, name: &str, pieces: &[Tensor]) -> Result<Tensor> {
        self.join_or(name, pieces, None)
    }

    /// The same, with a framework's own cut for when no rule matches.
    pub fn join_or(&self, name: &str, pieces: &[Tensor], built_in: Option<Cut>) -> Result<Tensor> {
        let ranks = pieces.len() as Rank;
        let ndim = pieces.first().map_or(0, Tensor::ndim);
        let known = self.cut(name, ndim, ranks)?.or(built_in);
        let complaint = || {
            let rule = format!("[[split]]\n    name = {name:?}");
            match &known {
                Some(cut) => message!(
                    "the ranks' copies of {name} differ. To take the first copy, give {} a file whose first \
                     rule for it has\n    {rule}\n    ranks = {}{}", Setting::Rules, format!("{:?}", cut.first_holders()),
                    if cut.dims().is_empty() { "" } else { "\n  beside its `axes`" }
                )
                .into(),
                None => Complaint::unknown_cut(message!(
                    "the ranks' copies of {name} differ, and nothing says how they fit together. Give {} a file \
                     with\n    {rule}\n    dim = D\n  where D is the dimension that is cut, or with `ranks = [0]` \
                     in place of `dim` to take the first copy", Setting::Rules
                )),
            }
        };
        let whole = Cut::whole(ranks);
        known
            .as_ref()
            .unwrap_or(&whole)
            .join(pieces, complaint)
            .map_err(|error| error.in_tensor(name))
    }

    /// Warns about each `[[split]]` and `[[layers]]` that matches none of these whole tensors' names.
    pub fn warn_about_idle_cuts(&self, names: &[&str], notes: &Notes) {
        let splits = self
            .0
            .split
            .iter()
            .map(|split| (&split.at, &split.rule.name));
        let layers = self
            .0
            .layers
            .iter()
            .map(|layers| (&layers.at, &layers.rule.merged));
        let mut unmatched = Unmatched::new(notes);
        for (at, pattern) in layers.chain(splits) {
            if !names.iter().any(|name| pattern.is_match(name)) {
                unmatched.warn(at, &pattern.to_string(), names.iter().copied());
            }
        }
    }

    fn find_cut(&self, name: &str, ndim: usize, ranks: Rank, reading: bool) -> Result<Option<Cut>> {
        let Some(Located { at, rule }) = self
            .0
            .split
            .iter()
            .find(|split| split.rule.name.is_match(name))
        else {
            return Ok(None);
        };
        let fail = |why: String| {
            Error::invalid(format!("{at} cannot cut {name} over {ranks} ranks: {why}"))
        };
        let cut = match &rule.how {
            _ if ranks == 1 => return Ok(Some(Cut::whole(1))),
            How::Whole => Cut::whole(ranks),
            How::Along { dim, .. } if *dim >= ndim => {
                return Err(fail(format!(
                    "`dim` is {dim}, counting from 0, but the tensor has {ndim} dimensions"
                )));
            }
            How::Along { dim, parts } => Cut::fused(*dim, parts, ranks),
            How::OnGrid { ndim: listed, .. } if *listed > ndim => {
                return Err(fail(format!(
                    "`axes` lists {listed} dimensions, but the tensor has {ndim}"
                )));
            }
            How::OnGrid { cut, .. } if cut.rank_count() != ranks => {
                return Err(fail(format!(
                    "the grid {:?} has {} ranks",
                    cut.grid(),
                    cut.rank_count()
                )));
            }
            How::OnGrid { cut, .. } => cut.clone(),
        };
        match &rule.ranks {
            Some(only) if reading => cut
                .reading_only(only)
                .map(Some)
                .map_err(|error| fail(error.to_string())),
            _ => Ok(Some(cut)),
        }
    }
}
