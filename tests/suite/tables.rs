//! Quotes, rows of absurd length, and files that are entered in the middle.

use std::os::unix::fs::FileExt;

use serde_json::json;
use stepwatch::record::Document;
use stepwatch::text::corpus::{Corpus, Sink};

use crate::support::*;

/// The `text` of each row, or the refusal.
fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let (scene, mut texts) = (Scene::new(), Vec::new());
    scene.write(name, content);
    let read = Corpus::open(&scene.path(name), None, 0).unwrap().rows(false, &mut |row| {
        texts.push(row["text"].as_str().unwrap().to_owned());
        Ok(true)
    });
    read.map(|()| texts).map_err(|error| format!("{error:#}"))
}

/// 300 rows in this layout, with other text in some of them.
fn table(layout: &str, edits: &[(usize, &str)]) -> String {
    let row = |number: usize| {
        let edit = edits.iter().find(|(edited, _)| *edited == number);
        let text = edit.map_or(format!("The baker sold {number} loaves"), |(_, text)| (*text).to_owned());
        layout.replace("id", &number.to_string()).replace("text", &text)
    };
    [layout.to_owned()].into_iter().chain((1..=300).map(row)).collect()
}

#[test]
fn a_stray_quote_is_refused_with_its_line_however_it_is_closed() {
    let closers = ["no quote", "\"A quoted cell\"", "\"another stray", "he said \"no\" twice", "a nail of 5\""];
    for layout in ["id,text\n", "text,id\r\n", "id\ttext\n", "id;text;source\n", "text\n"] {
        for closer in closers {
            let error = read("a.csv", table(layout, &[(100, "\"Unclosed"), (200, closer)])).unwrap_err();
            assert_has(format!("{layout:?} {closer}: {error}"), "a.csv: line 101 ");
            assert_has(error, "quote");
        }
    }
    assert_has(read("a.csv", table("id,text\n", &[(1, "\"Open, and"), (2, "shut\"")])).unwrap_err(), "line 2 ");
    assert_has(read("a.csv", table("id,text\n", &[(300, "\"Last")])).unwrap_err(), "line 301 ");
    assert_has(read("a.csv", "id,\"text\n1,a\n2,b\n3,c\"\n4,d\n").unwrap_err(), "line 1 ");
    assert_has(read("a.csv", "# By hand\nid,text\n1,\"a\nb\"\n2,\"Hi\" she said\n").unwrap_err(), "line 5 ");
}

#[test]
fn sound_quoting_is_read_as_pandas_reads_it() {
    // pandas.read_csv(path)["text"]
    let cells = [
        ("\"Dear Mina,\nwell, then.\n\nYours, Ana\"", "Dear Mina,\nwell, then.\n\nYours, Ana"),
        ("\"It costs\nabout 1,000 coins\"", "It costs\nabout 1,000 coins"),
        ("\"Pairs:\n1,2\n3,4\n5,6\"", "Pairs:\n1,2\n3,4\n5,6"),
        ("\"He said \"\"no\"\"\"", "He said \"no\""),
        ("a nail of 5\" or \"so\"", "a nail of 5\" or \"so\""),
        ("\"\"\"No,\"\" he said\n\"\"Yes,\"\" she said\"", "\"No,\" he said\n\"Yes,\" she said"),
        ("\"spaced\" ", "spaced "),
    ];
    let thousands = "\"Some 1,024 boxes\nand 2,048 sacks\nand 4,096 nails\"";
    assert_eq!(read("a.csv", format!("text,source\n{thousands},web\na,web\n")).unwrap().len(), 2);
    assert_eq!(read("a.csv", format!("source,text\nweb,a\nweb,{thousands}\n")).unwrap().len(), 2);
    for layout in ["id,text\n", "text,id\r\n", "text\n", "id;text\r"] {
        for (written, meant) in cells {
            let texts = read("a.csv", table(layout, &[(100, written)])).unwrap();
            assert_eq!((texts.len(), texts[99].as_str()), (300, meant), "{layout:?}");
        }
    }
}

#[test]
fn an_array_is_cut_into_rows_only_outside_its_strings() {
    let texts = ["a, ] } \" [", "\\", "{"];
    let rows = json!(texts.map(|text| json!({"text": text, "more": [[1, 2], {"a": "]"}]})));
    assert_eq!(read("a.json", format!("{rows:#}\n")).unwrap(), texts);
    assert_eq!(read("a.json", "[ ]").unwrap().len(), 0);
    for broken in [r#"[{"text": "a"},"#, r#"[{"text": "a"},]"#, r#"[{"text": "a"} {}]"#, r#"[{"text": "a"}] x"#] {
        assert_has(read("a.json", broken).unwrap_err(), "not a JSON array of rows");
    }
}

#[test]
fn an_endless_row_is_refused_in_every_format() {
    let scene = Scene::new();
    let openings = [
        ("a.csv", "id,text\n1,", "line 2"),
        ("quoted.csv", "id,text\n1,\"", "line 2"),
        ("header.tsv", "", "line 1"),
        ("a.jsonl", "{\"text\": \"", "line 1"),
        ("a.json", "[\n{\"text\": \"", "row 1"),
    ];
    let zeros = zstd::encode_all(&vec![0; 1 << 20][..], 1).unwrap().repeat(3000);
    for (name, opening, place) in openings {
        let file = std::fs::File::create(scene.path(name)).unwrap();
        file.write_all_at(opening.as_bytes(), 0).unwrap();
        file.set_len(3 << 30).unwrap();
        scene.run(&format!("watch --once out --val {name}")).refused(1, &[name, place, "limit of 64 MiB"]);

        let packed = format!("{name}.zst");
        scene.write(&packed, [zstd::encode_all(opening.as_bytes(), 1).unwrap(), zeros.clone()].concat());
        let corpus = Corpus::open(&scene.path(packed), None, 0).unwrap();
        assert_has(format!("{:#}", corpus.first().unwrap_err()), "limit of 64 MiB");
    }
    assert_has(read("wide.csv", "a,text\n".to_owned() + &",".repeat(1 << 17)).unwrap_err(), "line 2 is over the limit");
}

#[test]
fn text_is_entered_at_any_byte_in_any_script_and_encoding() {
    let scene = Scene::new();
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for unit in ["面包师早上卖面包。", "คนทำขนมปัง", "𠮷𩸽🙂", "née à Liège "] {
        let (text, rows) = (unit.repeat(1000), format!("{}\n", json!({"text": unit})).repeat(100));
        for encode in encodings {
            for (name, content) in [("a.txt", &text), ("a.jsonl", &rows)] {
                scene.write(name, encode(content));
                let corpus = Corpus::open(&scene.path(name), None, 0).unwrap();
                for offset in 1000..1012 {
                    let (shard, mut found) = (&corpus.shards[0], String::new());
                    let mut take = |document| {
                        let Document::Text(piece) = document else { panic!("{document:?} is not text") };
                        found += &piece;
                        Ok(true)
                    };
                    let sink = &mut Sink { piece_bytes: 1000, take: &mut take };
                    corpus.read_from(shard, shard.entry_point(offset).unwrap(), sink).unwrap();
                    assert!(found.len() > 500 && text.ends_with(&found), "{name} of {unit} from {offset}");
                }
            }
        }
    }
}
