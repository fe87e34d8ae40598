-- Preference pairs have a loss of their own, against a reference model that is scored once.
ALTER TABLE protocols ADD quantity TEXT NOT NULL DEFAULT 'cross_entropy';
ALTER TABLE stages ADD preferences TEXT;
ALTER TABLE slice_nats ADD pairs BLOB;

CREATE TABLE reference_scores (
    run_id INTEGER NOT NULL REFERENCES runs,
    recipe TEXT NOT NULL,
    scores TEXT NOT NULL,
    PRIMARY KEY (run_id, recipe)
) STRICT;

DROP VIEW curve;
CREATE VIEW curve AS
SELECT runs.name AS run, step, losses.split, loss, loss_margin, perplexity, bpb, bpb_margin, bpc, tokens,
       checkpoints.verdict, losses.protocol,
       json_extract(preferences, '$[#-1].loss') AS preference_loss,
       json_extract(preferences, '$[#-1].accuracy') AS preference_accuracy,
       json_extract(preferences, '$[#-1].reward_margin') AS preference_reward_margin
FROM runs
JOIN checkpoints ON checkpoints.run_id = runs.id AND NOT superseded
JOIN losses ON losses.checkpoint_id = checkpoints.id
JOIN splits ON splits.run_id = runs.id AND splits.name = losses.split AND splits.recipe = losses.recipe
LEFT JOIN stages ON stages.checkpoint_id = checkpoints.id AND stages.split = losses.split AND stages.recipe = losses.recipe;
