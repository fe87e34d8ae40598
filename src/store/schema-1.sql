-- docs/database.md describes these tables. SQLite stores a NaN as NULL.

CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    path TEXT NOT NULL UNIQUE,
    watched_since REAL NOT NULL,
    verdict TEXT NOT NULL DEFAULT 'unknown',
    reason TEXT NOT NULL DEFAULT 'no checkpoint has been scored yet',
    best_step INTEGER,
    facts TEXT NOT NULL DEFAULT '{}',
    conditions TEXT NOT NULL DEFAULT '{}'
) STRICT;

CREATE TABLE samples (
    id INTEGER PRIMARY KEY,
    run_id INTEGER NOT NULL REFERENCES runs,
    sample_key TEXT,
    source_stamp TEXT NOT NULL,
    in_training INTEGER,
    documents TEXT NOT NULL,
    UNIQUE (run_id, sample_key)
) STRICT;

CREATE TABLE splits (
    run_id INTEGER NOT NULL REFERENCES runs,
    position INTEGER NOT NULL,
    name TEXT NOT NULL,
    path TEXT NOT NULL,
    sample_key TEXT NOT NULL,
    recipe TEXT NOT NULL,
    PRIMARY KEY (run_id, name)
) STRICT;

CREATE TABLE checkpoints (
    id INTEGER PRIMARY KEY,
    run_id INTEGER NOT NULL REFERENCES runs,
    step INTEGER NOT NULL,
    path TEXT NOT NULL,
    saved_at REAL NOT NULL,
    stamp TEXT NOT NULL,
    read_stamp TEXT,
    content TEXT,
    state TEXT NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'evaluated', 'failed', 'missed')),
    error TEXT,
    cause TEXT,
    superseded INTEGER NOT NULL DEFAULT 0,
    verdict TEXT,
    trainer_train_loss REAL,
    trainer_val_loss REAL,
    trainer_val_bpb REAL,
    sheet_key TEXT,
    repetition REAL,
    copied REAL,
    pass_rate REAL
) STRICT;
CREATE INDEX checkpoints_by_run ON checkpoints (run_id, step);
CREATE UNIQUE INDEX one_checkpoint_a_step ON checkpoints (run_id, step) WHERE NOT superseded;

CREATE TABLE trainer_log (
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints,
    step INTEGER NOT NULL,
    metric TEXT NOT NULL CHECK (metric IN ('train_loss', 'val_loss', 'val_bpb')),
    value REAL,
    PRIMARY KEY (checkpoint_id, step, metric)
) STRICT, WITHOUT ROWID;

CREATE TABLE protocols (
    protocol TEXT PRIMARY KEY,
    sample_id INTEGER NOT NULL REFERENCES samples,
    text_hash TEXT NOT NULL,
    context INTEGER NOT NULL,
    chance_loss REAL NOT NULL,
    units TEXT NOT NULL
) STRICT;

CREATE TABLE losses (
    id INTEGER PRIMARY KEY,
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints,
    split TEXT NOT NULL,
    recipe TEXT NOT NULL,
    protocol TEXT NOT NULL REFERENCES protocols,
    documents INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    characters INTEGER NOT NULL,
    loss REAL,
    perplexity REAL,
    bpb REAL,
    bpc REAL,
    loss_margin REAL,
    perplexity_margin REAL,
    bpb_margin REAL,
    bpc_margin REAL,
    device TEXT NOT NULL,
    precision TEXT NOT NULL,
    evaluated_at REAL NOT NULL,
    UNIQUE (checkpoint_id, split, recipe)
) STRICT;

CREATE TABLE unit_nats (
    loss_id INTEGER PRIMARY KEY REFERENCES losses,
    nats BLOB NOT NULL
) STRICT;

CREATE TABLE prompts (
    id INTEGER PRIMARY KEY,
    run_id INTEGER NOT NULL REFERENCES runs,
    protocol TEXT NOT NULL,
    position INTEGER,
    name TEXT NOT NULL,
    prompt TEXT NOT NULL,
    messages TEXT,
    expected TEXT,
    max_new_tokens INTEGER NOT NULL,
    temperature REAL NOT NULL,
    seed INTEGER NOT NULL,
    ignore_eos INTEGER NOT NULL,
    UNIQUE (run_id, protocol)
) STRICT;

CREATE TABLE generations (
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints,
    prompt_id INTEGER NOT NULL REFERENCES prompts,
    text TEXT NOT NULL,
    token_ids TEXT NOT NULL,
    space_before INTEGER NOT NULL,
    skipped TEXT,
    stopped INTEGER NOT NULL,
    passed INTEGER,
    repeated TEXT NOT NULL,
    copied TEXT,
    device TEXT NOT NULL,
    precision TEXT NOT NULL,
    PRIMARY KEY (checkpoint_id, prompt_id)
) STRICT;

CREATE TABLE tasks (
    run_id INTEGER NOT NULL REFERENCES runs,
    position INTEGER NOT NULL,
    name TEXT NOT NULL,
    recipe TEXT NOT NULL,
    PRIMARY KEY (run_id, name)
) STRICT;

CREATE TABLE task_items (
    protocol TEXT PRIMARY KEY,
    items TEXT NOT NULL
) STRICT;

CREATE TABLE task_results (
    id INTEGER PRIMARY KEY,
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints,
    task TEXT NOT NULL,
    recipe TEXT NOT NULL,
    protocol TEXT NOT NULL REFERENCES task_items,
    n INTEGER NOT NULL,
    shots INTEGER NOT NULL,
    settings TEXT NOT NULL,
    measures TEXT NOT NULL,
    baseline TEXT,
    device TEXT NOT NULL,
    precision TEXT NOT NULL,
    evaluated_at REAL NOT NULL,
    UNIQUE (checkpoint_id, recipe)
) STRICT;

CREATE TABLE task_outcomes (
    result_id INTEGER PRIMARY KEY REFERENCES task_results,
    outcomes TEXT NOT NULL
) STRICT;

CREATE VIEW scores AS
SELECT runs.name AS run, step, task, json_extract(measure.value, '$.name') AS metric,
       json_extract(measure.value, '$.value') AS score, json_extract(measure.value, '$.margin') AS margin,
       n, shots, settings, protocol
FROM runs
JOIN checkpoints ON checkpoints.run_id = runs.id AND NOT superseded
JOIN task_results ON checkpoint_id = checkpoints.id
JOIN tasks ON tasks.run_id = runs.id AND tasks.recipe = task_results.recipe
JOIN json_each(measures) AS measure;

CREATE VIEW curve AS
SELECT runs.name AS run, step, split, loss, loss_margin, perplexity, bpb, bpb_margin, bpc, tokens,
       checkpoints.verdict, protocol
FROM runs
JOIN checkpoints ON checkpoints.run_id = runs.id AND NOT superseded
JOIN losses ON checkpoint_id = checkpoints.id
JOIN splits ON splits.run_id = runs.id AND splits.name = split AND splits.recipe = losses.recipe;

CREATE VIEW sheet AS
SELECT runs.name AS run, step, prompts.name AS id, prompt, text, passed, skipped,
       max_new_tokens, temperature, seed, ignore_eos
FROM runs
JOIN checkpoints ON checkpoints.run_id = runs.id AND NOT superseded
JOIN generations ON checkpoint_id = checkpoints.id
JOIN prompts ON prompts.id = prompt_id;
