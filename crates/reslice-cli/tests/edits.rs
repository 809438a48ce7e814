//! Selecting, renaming, rules files, casts and `--like`, through the command line.

mod support;

use support::Scratch;

const RULES: &str =
    "# Größen\n[[rename]]\nfrom = \"tête.{rest}\"\nto = \"头.{rest}\"\n\n[[drop]]\nname = \"b\"\n";
const NAME_MAP: &str = "{\n  \"tête.w\": \"b\",\n  \"b\": \"头.w\"\n}\n";

fn scratch() -> Scratch {
    let scratch = Scratch::empty();
    scratch.write_tensors(
        "in.safetensors",
        &[("tête.w", &[2], &[1.0, 2.0]), ("b", &[1], &[3.0])],
    );
    scratch
}

fn names(scratch: &Scratch, options: &str) -> Vec<String> {
    scratch.ok(&format!(
        "convert in.safetensors out.safetensors --force {options}"
    ));
    scratch.digests("out.safetensors").into_keys().collect()
}

fn as_people_save_it(text: &str) -> Vec<Vec<u8>> {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(bytes)
            .collect()
    };
    let texts = [
        format!("\u{feff}{text}"),
        text.replace('\n', "\r\n"),
        text.replace('\n', "\r"),
        text.replace(' ', "\t").replace('\n', "  \n\n"),
        text.replace(" = ", "=")
            .replace(": ", ":")
            .trim_end()
            .into(),
        text.replace('ê', "\\u00ea"),
    ];
    texts
        .into_iter()
        .map(String::into_bytes)
        .chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)])
        .collect()
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let scratch = scratch();
    let source = scratch.digests("in.safetensors");
    for (option, text, expected) in [
        ("--rules", RULES, vec![("头.w", "tête.w")]),
        ("--name-map", NAME_MAP, vec![("b", "tête.w"), ("头.w", "b")]),
    ] {
        for saved in as_people_save_it(text) {
            scratch.write("edits", &saved);
            let outcome = scratch.ok(&format!(
                "convert in.safetensors out.safetensors --force -q {option} edits"
            ));
            assert_eq!(outcome.stderr, "");
            let expected = expected
                .iter()
                .map(|&(new, old)| (new.to_owned(), source[old].clone()));
            assert_eq!(scratch.digests("out.safetensors"), expected.collect());
        }
    }
}

#[test]
fn a_file_that_cannot_be_read_as_meant_gets_its_cause() {
    let scratch = scratch();
    let check = |option: &str, content: &[u8], status: i32, words: &[&str]| {
        scratch.write("edits", content);
        scratch.exits(
            status,
            &format!("convert in.safetensors out.safetensors --force {option} edits"),
            words,
        );
    };
    check(
        "--rules",
        b"[[drop]]\nname = \"t\xeate.w\"",
        2,
        &["edits", "UTF-8"],
    );
    check(
        "--rules",
        "[[drop]]\r\nname = “b”".as_bytes(),
        2,
        &["edits:2", "curly"],
    );
    check(
        "--rules",
        "\n[[drop]]\nname\u{a0}= 'b'".as_bytes(),
        2,
        &["edits:3", "non-breaking"],
    );
    check(
        "--rules",
        b"[drop]\nname = 'b'",
        2,
        &["edits:1", "double brackets"],
    );
    check(
        "--rules",
        RULES.replace('ê', "e\u{302}").as_bytes(),
        0,
        &["edits:2", "tête.w", "accents"],
    );
    check(
        "--name-map",
        "{“b”: “c”}".as_bytes(),
        2,
        &["edits", "curly"],
    );
    check(
        "--name-map",
        br#"{"b": "c", "b": "d"}"#,
        2,
        &["b has two new names"],
    );
    check(
        "--name-map",
        br#"{"b ": "c"}"#,
        0,
        &["edits", "ends with a space"],
    );
}

#[test]
fn selection_comes_first_and_then_each_kind_of_renaming() {
    let scratch = scratch();
    scratch.write("map.json", r#"{"w_1": "x"}"#);
    scratch.write("rules.toml", "[[rename]]\nfrom = 'x'\nto = 'y'");
    let options = "--rules rules.toml --name-map map.json --rename (w)=$1_1 --strip-prefix tête. --include t*";
    assert_eq!(names(&scratch, options), ["y"]);
    assert_eq!(
        names(&scratch, r"--rename (.*)\.(w)=\2.\1 --exclude b"),
        ["w.tête"]
    );
}

#[test]
fn a_slip_gets_a_suggestion() {
    let scratch = scratch();
    let convert = "convert in.safetensors out.safetensors";
    scratch.refuses(
        &format!("{convert} --rules megatron_to_HF"),
        &["did you mean megatron-to-hf"],
    );
    scratch.refuses(
        &format!("{convert} --rules absent.toml"),
        &["absent.toml", "meta-to-hf"],
    );
    scratch.refuses(&format!("{convert} --rename b=$1"), &["no group 1"]);
    scratch.refuses(
        &format!("{convert} --rename ^.*$=same"),
        &["two tensors", "same"],
    );
    scratch.exits(
        0,
        &format!("{convert} --exclude têtes.*"),
        &["--exclude \"têtes.*\"", "nearest name is tête.w"],
    );
}

#[test]
fn keep_dtype_spares_what_it_matches() {
    let scratch = scratch();
    scratch.ok("convert in.safetensors out.safetensors --dtype bf16 --keep-dtype *.w");
    let written = scratch.digests("out.safetensors");
    assert!(written["b"].starts_with("BF16 "));
    assert_eq!(
        written["tête.w"],
        scratch.digests("in.safetensors")["tête.w"]
    );
}

#[test]
fn a_tensor_of_a_missing_shard_is_not_taken_for_one_of_another_shape() {
    let scratch = scratch();
    scratch.write_tensors("hf/one.safetensors", &[("b", &[1], &[4.0])]);
    let index = r#"{"weight_map": {"b": "one.safetensors", "tête.w": "two.safetensors"}}"#;
    scratch.write("hf/model.safetensors.index.json", index);
    scratch.write("rules.toml", "[[unstack]]\nfrom = '*.w'\nto = '*.{n}'");
    scratch.refuses(
        "convert hf out.safetensors --like in.safetensors",
        &["two.safetensors"],
    );
    scratch.refuses(
        "convert in.safetensors out.safetensors --like hf",
        &["two.safetensors"],
    );
    scratch.refuses(
        "convert hf out.safetensors --rules rules.toml",
        &["two.safetensors"],
    );
}

#[test]
fn strict_makes_each_misfit_an_error() {
    let scratch = scratch();
    let line = "convert in.safetensors out.safetensors --like like.safetensors --strict";
    type Row<'a> = (&'a str, &'a [u64], &'a [f32]);
    let same: Row = ("b", &[1], &[0.0]);
    let misfits: [(&[Row], &str); 5] = [
        (&[same, ("tête.w", &[1], &[0.0])], "cropped"),
        (&[same, ("tête.w", &[3], &[0.0; 3])], "padded"),
        (&[same, ("tête.w", &[2, 1], &[0.0; 2])], "skipped"),
        (&[same], "unused"),
        (
            &[same, ("tête.w", &[2], &[0.0; 2]), ("tête.w2", &[1], &[0.0])],
            "absent",
        ),
    ];
    for (template, kind) in misfits {
        scratch.write_tensors("like.safetensors", template);
        scratch.refuses(line, &[kind, "tête.w"]);
    }
    scratch.write_tensors("like.safetensors", &[same, ("tête.w", &[2], &[0.0; 2])]);
    scratch.ok(line);
    assert_eq!(
        scratch.digests("out.safetensors"),
        scratch.digests("in.safetensors")
    );
}

#[test]
fn like_keeps_a_tie_of_which_the_source_has_one_side() {
    let scratch = Scratch::of("torch/views");
    let template = std::fs::read_dir(scratch.path("input"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let template = template.display();
    scratch.write_tensors("half.safetensors", &[("flat", &[2], &[7.0, 7.0])]);
    scratch.ok(&format!("convert {template} before.safetensors"));
    scratch.ok(&format!(
        "convert half.safetensors after.safetensors --like {template}"
    ));
    let [before, after] =
        ["before.safetensors", "after.safetensors"].map(|file| scratch.digests(file));
    assert_ne!(after["flat"], before["flat"]);
    assert_eq!(after["tied"], after["flat"]);
}

#[test]
fn a_cast_that_overflows_fp16_is_refused_by_name() {
    let scratch = Scratch::empty();
    let fits = [65519.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    scratch.write_tensors(
        "in.safetensors",
        &[
            ("a", &[4], &fits),
            ("large", &[2], &[1.0, -65520.0]),
            ("z", &[4], &fits),
        ],
    );
    scratch.refuses(
        "convert in.safetensors out.pt --dtype fp16",
        &["tensor large", "--allow overflow"],
    );
    scratch.ok("convert in.safetensors kept.pt --dtype fp16 --keep-dtype large");
    scratch.ok("convert in.safetensors wide.pt --dtype bf16");
    scratch.refuses(
        "convert wide.pt out.pt --dtype fp16 --include a",
        &["tensor a"],
    );
    scratch.refuses(
        "convert in.safetensors out.pt --dtype fp16 --allow damaged",
        &["tensor large"],
    );
    scratch.exits(
        0,
        "convert in.safetensors half.pt --dtype fp16 --allow overflow",
        &["warning", "tensor large"],
    );
    scratch.refuses(
        "convert in.safetensors out.pt --like half.pt",
        &["tensor large"],
    );
}

#[test]
fn optimizer_state_is_cast_only_when_it_alone_is_asked_for() {
    let scratch = Scratch::empty();
    scratch.write_tensors(
        "in.safetensors",
        &[
            ("w", &[1], &[1.0]),
            ("optimizer.w.exp_avg_sq", &[1], &[1e-12]),
        ],
    );
    let dtypes = |options: &str| {
        scratch.ok(&format!(
            "convert in.safetensors out.safetensors --force --dtype bf16 {options}"
        ));
        let digests = scratch.digests("out.safetensors").into_values();
        digests
            .map(|digest| digest.split(' ').next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(dtypes("--state all"), ["F32", "BF16"]);
    assert_eq!(dtypes("--state optimizer"), ["BF16"]);
    assert_eq!(dtypes("--state all --include optimizer.*"), ["BF16"]);
}

#[test]
fn the_scales_of_quantized_weights_are_never_rounded() {
    let scratch = Scratch::empty();
    let write = |weight: &str, dtype: &str, scale: &str| {
        let header = serde_json::json!({
            weight: { "dtype": dtype, "shape": [2, 2], "data_offsets": [0, 4] },
            scale: { "dtype": "F32", "shape": [1], "data_offsets": [4, 8] },
            "norm.weight": { "dtype": "F32", "shape": [1], "data_offsets": [8, 12] },
        });
        let header = header.to_string();
        scratch.write(
            "in.safetensors",
            [
                &(header.len() as u64).to_le_bytes(),
                header.as_bytes(),
                &[1; 12],
            ]
            .concat(),
        );
    };
    let keeps = |scale: &str, options: &str| {
        scratch.ok(&format!(
            "convert in.safetensors out.safetensors --force --dtype bf16 {options}"
        ));
        let digests = scratch.digests("out.safetensors");
        assert!(
            digests[scale].starts_with("F32") && digests["norm.weight"].starts_with("BF16"),
            "{digests:?}"
        );
    };
    for (weight, dtype, scale) in [
        ("q.weight", "F8_E4M3", "q.weight_scale_inv"),
        ("e.up_blocks", "U8", "e.up_scales"),
    ] {
        write(weight, dtype, scale);
        scratch.refuses(
            "convert in.safetensors new.safetensors --dtype bf16",
            &[weight, scale],
        );
        keeps(scale, &format!("--keep-dtype {weight}"));
    }
    for (weight, dtype, scale) in [
        ("q.weight", "U8", "q.weight.absmax"),
        ("q.qweight", "I8", "q.scales"),
    ] {
        write(weight, dtype, scale);
        keeps(scale, "");
    }
}
