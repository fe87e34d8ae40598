-- Format 1 froze conversations and tokenized rows without their tools and masks, and scored other tokens of them. A run
-- that has such a sample keeps all of it under keys that no settings lead to, and so goes on as after a change of settings.
CREATE TEMP TABLE misread AS
SELECT DISTINCT samples.run_id
FROM samples
JOIN splits USING (run_id, sample_key), json_each(samples.documents) AS document, json_each(document.value) AS kind
WHERE kind.key IN ('chat', 'completion', 'labelled') OR kind.key = 'tokens' AND splits.path NOT LIKE '%.bin%';

UPDATE samples SET sample_key = substr(sample_key, 9) || substr(sample_key, 1, 8) WHERE run_id IN misread;
UPDATE splits
SET sample_key = substr(sample_key, 9) || substr(sample_key, 1, 8), recipe = substr(recipe, 9) || substr(recipe, 1, 8)
WHERE run_id IN misread;
UPDATE losses SET recipe = substr(recipe, 9) || substr(recipe, 1, 8)
WHERE checkpoint_id IN (SELECT id FROM checkpoints WHERE run_id IN misread);
DROP TABLE misread;
