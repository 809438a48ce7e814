//! A MindSpore strategy, as protobuf or JSON: parse it, use its layouts, and write it again.
#![no_main]

use reslice_mindspore_ckpt::StrategyFile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(file) = StrategyFile::parse("input", bytes) else {
        return;
    };
    let _ = (file.to_protobuf(), file.to_json());
    let Ok(strategy) = file.strategy() else {
        return;
    };
    let _ = strategy.holders_for(Some(&strategy), 0);
    for listed in strategy.tensors() {
        for layout in strategy
            .stages()
            .iter()
            .take(4)
            .filter_map(|&stage| listed.in_stage(stage))
        {
            if let Ok(shape) = layout.whole_shape(&vec![6; layout.tensor_map().len()]) {
                let _ = layout.region_of(layout.ranks() - 1, &shape);
            }
        }
    }
    let _ = StrategyFile::new(&strategy).to_protobuf();
});
