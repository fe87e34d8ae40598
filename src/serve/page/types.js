// The shapes of the server's JSON. A number that is not finite is null, and an unknown one is absent.

/**
 * @typedef {object} Figures
 * @property {number} share How much of the sample has been scored, which the three counts are of.
 * @property {number} documents
 * @property {number} tokens
 * @property {number} bytes
 * @property {number | null} loss
 * @property {number | null} perplexity
 * @property {number | null} bpb
 * @property {number} [loss_margin]
 * @property {number} [perplexity_margin]
 * @property {number} [bpb_margin]
 * @property {Preference} [preference] With it, the other figures are those of the chosen replies.
 *
 * @typedef {{loss: number | null, accuracy: number | null, reward_margin: number | null, loss_margin?: number}} Preference
 * @typedef {"loss" | "perplexity" | "bpb" | "preference_loss" | "accuracy" | "reward_margin"} Metric
 * @typedef {{step: number, train_loss?: number | null, val_loss?: number | null, val_bpb?: number | null}} Logged
 * @typedef {{name: string, path: string, text_hash?: string, protocol?: string, context?: number}} DataSet
 * @typedef {{max_new_tokens: number, temperature: number, seed: number, ignore_eos: boolean}} Decoding
 * @typedef {{start: number, end: number}} Span
 *
 * @typedef {object} Checkpoint
 * @property {number} id
 * @property {number} step
 * @property {string} state
 * @property {string} [verdict]
 * @property {string} [error]
 * @property {string} [device]
 * @property {string} [precision]
 * @property {Record<string, Figures>} splits
 * @property {Logged} [trainer]
 * @property {{repetition?: number, copied?: number, copied_gap?: {reason: "too_short" | "out_of_time" | "unreadable", searched: number}, pass_rate?: number}} [sheet]
 * @property {Record<string, TaskFigures>} [tasks]
 *
 * @typedef {{step: number, path: string, bytes: number, role: "best" | "former_best" | "held"}} Kept
 *
 * @typedef {"starved" | "streamed" | "gpu_taken"} Slowness
 * @typedef {{step: number, doing: string, progress?: number, due_at?: number, slow: Slowness[]}} Underway
 *
 * @typedef {object} Summary
 * @property {string} name
 * @property {"cross_entropy" | "dpo" | "other"} objective What the trainer's own losses are of.
 * @property {string} verdict
 * @property {string} reason
 * @property {number} [best_step]
 * @property {string} [best_path]
 * @property {Kept[]} kept
 * @property {number} [alert_step]
 * @property {boolean} finished
 * @property {boolean} watched
 * @property {boolean} displaced
 * @property {string} [stuck]
 * @property {number} backlog
 * @property {number} part_scored
 * @property {Underway[]} underway
 * @property {boolean} by_trainer_log
 * @property {number} [last_checkpoint_at]
 * @property {string} [error]
 * @property {string[]} notes
 * @property {number} revision
 *
 * @typedef {object} Prompt
 * @property {string} protocol
 * @property {string} id
 * @property {string} prompt
 * @property {boolean} chat
 * @property {string} [expected]
 * @property {Decoding} settings
 * @property {boolean} retired
 *
 * @typedef {Summary & {sets: DataSet[], checkpoints: Checkpoint[], prompts: Prompt[], logged: Logged[]}} Run
 *
 * @typedef {object} Continuation
 * @property {string} text
 * @property {boolean} [space_before]
 * @property {string} [skipped]
 * @property {boolean} stopped
 * @property {boolean} [passed]
 * @property {Span[]} repeated
 * @property {Span[]} [copied]
 *
 * @typedef {Record<string, Continuation>} Generations By the protocol of their prompt.
 *
 * @typedef {{text: string, difference: number}} Mover
 *
 * @typedef {object} Comparison Without `summary`, only tasks were compared.
 * @property {string} [summary]
 * @property {string} method
 * @property {Mover[]} most_worse
 * @property {Mover[]} most_better
 * @property {string} [loss_error]
 * @property {Record<string, TaskDifference>} [tasks]
 *
 * @typedef {{n: number, shots?: number, metric: string, settings: string} & Record<string, any>} TaskFigures
 * @typedef {{count: number, items: {prompt: string, expected: string, a: string, b: string}[]}} Flips
 *
 * @typedef {object} TaskDifference With `error`, it has nothing else.
 * @property {string} [error]
 * @property {{name: string, score: number}} a
 * @property {{name: string, score: number}} b
 * @property {string} metric
 * @property {number} n
 * @property {number} [shots]
 * @property {string} settings
 * @property {number} difference
 * @property {number} [margin]
 * @property {number} adjusted_p_value
 * @property {string} answer
 * @property {Flips} [gained]
 * @property {Flips} [lost]
 *
 * @typedef {object} Column
 * @property {string} key As in `run@step`.
 * @property {Run} run
 * @property {Checkpoint} checkpoint
 * @property {boolean} pinned
 * @property {Generations} generations
 */

export {};
