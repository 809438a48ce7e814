//! Strategy files: one rank's or a merged one, in protobuf or JSON.

mod json;
mod layout;

use std::collections::HashMap;

use prost::Message;
use reslice_core::{Error, Location, Result, Span};
use reslice_layout::{Listing, Strategy};

use self::proto::{
    ParallelLayoutItem, ParallelLayouts, ParallelStrategyItem, ParallelStrategyMap,
    ParallelStrategys,
};
use crate::Kind;
use crate::wire::{Cursor, Field};

#[allow(unreachable_pub, reason = "generated")]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/strategy.rs"));
}

/// The most bytes in a strategy file.
const BYTE_LIMIT: u64 = 256 << 20;
/// The most operators and layouts in one.
const ITEM_LIMIT: usize = 1 << 21;

/// A strategy file, with all that it takes to write it again.
#[derive(Clone, Debug)]
pub struct StrategyFile {
    /// What errors call it.
    name: String,
    operators: Vec<ParallelStrategyItem>,
    items: Vec<Item>,
    /// Whether each layout's name starts with its stage.
    is_merged: bool,
}

#[derive(Clone, Debug)]
struct Item {
    stage: u32,
    name: String,
    layout: ParallelLayouts,
    shape: Option<Vec<u64>>,
}

impl StrategyFile {
    /// Reads a file in either form.
    pub fn open(file: &Location) -> Result<Self> {
        let span = file.open()?;
        if span.len() > BYTE_LIMIT {
            let limit = format!("{file} is over the limit of {BYTE_LIMIT} bytes for a strategy");
            return Err(Error::limit(format!("{limit}; is it a checkpoint?")));
        }
        match span.read_all()?.as_slice() {
            [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => {
                Self::parse(span.name(), file.read_text()?.as_bytes())
            }
            bytes => Self::parse(span.name(), bytes),
        }
    }

    /// Parses either form. Errors call the file `name`.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self> {
        let text = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
        let is_json = text.trim_ascii_start().starts_with(b"{");
        let (operators, items) = match Kind::of_head(bytes) {
            _ if is_json => json::parse(text)
                .map_err(|cause| Error::damaged(name, format!("not a strategy: {cause}")))?,
            Kind::Strategy => decode(name, bytes)?,
            Kind::Checkpoint | Kind::Encrypted(_) | Kind::Safetensors => {
                return Err(Error::invalid(format!(
                    "{name} is a checkpoint, but a strategy file was expected"
                )));
            }
            Kind::Empty => {
                return Err(Error::damaged(
                    name,
                    "it is empty, but a strategy was expected",
                ));
            }
            Kind::Other => {
                let forms = "in protobuf or in JSON, which may have no comment before its {";
                return Err(Error::damaged(
                    name,
                    format!("it is not a MindSpore strategy, {forms}"),
                ));
            }
        };
        if items.is_empty() {
            return Err(Error::damaged(name, "the strategy lists no tensor"));
        }
        Ok(Self::with_stages(name, operators, items))
    }

    fn with_stages(name: &str, operators: Vec<ParallelStrategyItem>, mut items: Vec<Item>) -> Self {
        let is_merged = items.iter().all(|item| split_stage(&item.name).is_some());
        let own_stage = operators
            .first()
            .map_or(0, |operator| operator.parallel_strategys.stage);
        for item in &mut items {
            let (stage, name) = split_stage(&item.name)
                .filter(|_| is_merged)
                .unwrap_or((own_stage, &item.name));
            item.stage = stage;
            item.name = name.to_owned();
        }
        Self {
            name: name.into(),
            operators,
            items,
            is_merged,
        }
    }

    /// The file for `strategy`: a merged one, unless there is only stage 0.
    pub fn new(strategy: &Strategy) -> Self {
        let mut items = Vec::new();
        for listed in strategy.tensors() {
            items.extend(listed.layouts.iter().map(|(stage, layout)| {
                let name = listed.name.clone();
                let shape = listed.shape.clone();
                Item {
                    stage: *stage,
                    name,
                    layout: layout::to_message(layout),
                    shape,
                }
            }));
        }
        let is_merged = items
            .iter()
            .any(|item| item.stage > 0 || split_stage(&item.name).is_some());
        // MindSpore learns a file's stage from its first operator.
        let operator = |&stage: &u32| ParallelStrategyItem {
            node_name: format!("stage{stage}"),
            parallel_strategys: ParallelStrategys {
                stage,
                parallel_strategy: Vec::new(),
            },
        };
        Self {
            name: "the strategy".into(),
            operators: strategy.stages().iter().map(operator).collect(),
            items,
            is_merged,
        }
    }

    /// What the file says of each tensor.
    pub fn strategy(&self) -> Result<Strategy> {
        let listing = |item: &Item| {
            let layout =
                layout::from_message(&item.layout).map_err(|error| error.in_tensor(&item.name))?;
            Ok(Listing {
                stage: item.stage,
                name: item.name.clone(),
                layout,
                shape: item.shape.clone(),
            })
        };
        let listings: Result<Vec<_>> = self.items.iter().map(listing).collect();
        listings
            .and_then(Strategy::new)
            .map_err(|error| error.within(&self.name))
    }

    /// Merges the files of a job's ranks, which errors then call `name`. Files of one stage must agree.
    pub fn merge(name: &str, files: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let mut merged = Self {
            name: name.into(),
            operators: Vec::new(),
            items: Vec::new(),
            is_merged: true,
        };
        let mut places = HashMap::new();
        let mut first_files = HashMap::new();
        for file in files {
            let Self {
                name,
                operators,
                items,
                ..
            } = file?;
            let is_new = |operator: &ParallelStrategyItem| {
                !first_files.contains_key(&operator.parallel_strategys.stage)
            };
            merged
                .operators
                .extend(operators.into_iter().filter(is_new));
            for item in items {
                let first: &String = first_files
                    .entry(item.stage)
                    .or_insert_with(|| name.clone());
                let place = *places
                    .entry((item.stage, item.name.clone()))
                    .or_insert(merged.items.len());
                match merged.items.get(place) {
                    None => merged.items.push(item),
                    Some(earlier) if layout::agree(&earlier.layout, &item.layout) => {}
                    Some(_) => {
                        let reason = format!(
                            "{first} and {name} cut it differently; keep only one run's strategies"
                        );
                        return Err(Error::mismatch(reason).in_tensor(&item.name));
                    }
                }
            }
        }
        merged
            .operators
            .sort_by_key(|operator| operator.parallel_strategys.stage);
        merged.items.sort_by_key(|item| item.stage);
        Ok(merged)
    }

    /// The protobuf form.
    pub fn to_protobuf(&self) -> Vec<u8> {
        let item = |item: &Item| ParallelLayoutItem {
            param_name: self.stored_name(item),
            parallel_layouts: layout::with_every_entry(item.layout.clone()),
        };
        let parallel_layout_item = self.items.iter().map(item).collect();
        ParallelStrategyMap {
            current_stage: 1,
            parallel_strategy_item: self.operators.clone(),
            parallel_layout_item,
        }
        .encode_to_vec()
    }

    /// The JSON form, which cannot say that several axes cut one dimension.
    pub fn to_json(&self) -> Result<String> {
        json::write(self)
    }

    fn stored_name(&self, item: &Item) -> String {
        if self.is_merged {
            format!("{}-{}", item.stage, item.name)
        } else {
            item.name.clone()
        }
    }
}

/// `1-layers.3.w` is `layers.3.w` in stage 1. The rest may hold more hyphens.
fn split_stage(name: &str) -> Option<(u32, &str)> {
    let (stage, rest) = name.split_once('-')?;
    let is_number = !stage.is_empty() && stage.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| (stage.parse().unwrap_or(u32::MAX), rest))
}

fn decode(name: &str, bytes: &[u8]) -> Result<(Vec<ParallelStrategyItem>, Vec<Item>)> {
    // An item of two bytes decodes to a hundred times that, so count them first.
    let span = Span::memory(name, bytes.to_vec());
    let mut cursor = Cursor::new(&span);
    let mut count = 0;
    while cursor.at < span.len() {
        if let (_, Field::BytesUntil(end)) = cursor.field(u64::MAX)? {
            cursor.at = end;
            count += 1;
        }
    }
    if cursor.at > span.len() {
        return Err(Error::damaged(name, "the strategy is cut short"));
    }
    if count > ITEM_LIMIT {
        return Err(Error::limit(format!(
            "{name} lists more than {ITEM_LIMIT} operators and tensors"
        )));
    }
    let message =
        ParallelStrategyMap::decode(bytes).map_err(|cause| Error::damaged(name, cause))?;
    let item = |item: ParallelLayoutItem| Item {
        stage: 0,
        name: item.param_name,
        layout: item.parallel_layouts,
        shape: None,
    };
    Ok((
        message.parallel_strategy_item,
        message.parallel_layout_item.into_iter().map(item).collect(),
    ))
}
