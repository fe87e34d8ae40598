-- A loss is scored in stages, and is in `losses` only once it is whole.
ALTER TABLE protocols ADD slicing TEXT;

CREATE TABLE stages (
    id INTEGER PRIMARY KEY,
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints,
    split TEXT NOT NULL,
    recipe TEXT NOT NULL,
    protocol TEXT NOT NULL REFERENCES protocols,
    stage_losses BLOB NOT NULL,
    part TEXT,
    device TEXT NOT NULL,
    precision TEXT NOT NULL,
    UNIQUE (checkpoint_id, split, recipe)
) STRICT;

CREATE TABLE slice_nats (
    stage_id INTEGER PRIMARY KEY REFERENCES stages,
    nats BLOB NOT NULL
) STRICT;

-- How much of the training data a search covered, where that was not all of it.
ALTER TABLE samples ADD training_searched REAL;
ALTER TABLE generations ADD copied_gap TEXT;
ALTER TABLE checkpoints ADD copied_gap TEXT;

-- Two generations for one prompt compare only if they have one protocol.
DROP VIEW sheet;
CREATE VIEW sheet AS
SELECT runs.name AS run, step, prompts.name AS id, prompt, text, passed, skipped,
       max_new_tokens, temperature, seed, ignore_eos, protocol
FROM runs
JOIN checkpoints ON checkpoints.run_id = runs.id AND NOT superseded
JOIN generations ON checkpoint_id = checkpoints.id
JOIN prompts ON prompts.id = prompt_id;
