-- A folder may hold one experiment after another, so a path no longer identifies a run. Names are kept distinct by the
-- daemon, which swaps them within a transaction.
CREATE TEMP TABLE runs_of_format_1 AS SELECT * FROM runs;
DROP TABLE runs;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    path TEXT NOT NULL,
    watched_since REAL NOT NULL,
    verdict TEXT NOT NULL,
    reason TEXT NOT NULL,
    best_step INTEGER,
    facts TEXT NOT NULL,
    conditions TEXT NOT NULL,
    displaced INTEGER NOT NULL DEFAULT 0,
    watched INTEGER NOT NULL DEFAULT 0,
    forgetting INTEGER NOT NULL DEFAULT 0
) STRICT;
INSERT INTO runs SELECT *, 0, 0, 0 FROM runs_of_format_1;
DROP TABLE runs_of_format_1;
CREATE INDEX runs_to_forget ON runs (id) WHERE forgetting;

ALTER TABLE checkpoints ADD kind TEXT NOT NULL DEFAULT 'numbered' CHECK (kind IN ('numbered', 'counted', 'final', 'base'));
ALTER TABLE checkpoints ADD fingerprint TEXT;
ALTER TABLE checkpoints ADD titles TEXT;
CREATE INDEX checkpoints_by_fingerprint ON checkpoints (fingerprint, stamp);

UPDATE checkpoints SET kind = CASE
    WHEN checkpoints.stamp = 'base' THEN 'base'
    WHEN json_extract(runs.conditions, '$.counted') AND json_extract(runs.conditions, '$.final_saved_at') IS NULL THEN 'counted'
    WHEN checkpoints.saved_at = json_extract(runs.conditions, '$.final_saved_at') AND (checkpoints.path = runs.path OR checkpoints.path LIKE '%final%') THEN 'final'
    ELSE 'numbered'
END FROM runs WHERE runs.id = run_id;
UPDATE checkpoints SET stamp = '0000000000000000', read_stamp = NULL WHERE stamp IN ('base', '');

CREATE TABLE dismissed (
    path TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    stamp TEXT NOT NULL,
    saved_at REAL NOT NULL,
    PRIMARY KEY (path, fingerprint, stamp)
) STRICT, WITHOUT ROWID;
