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
