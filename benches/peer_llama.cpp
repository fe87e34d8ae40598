// llama.cpp as a peer. Its own llama-perplexity scores only the second half of each window, so this drives the library
// through the same work as the others. Usage: MODEL THREADS, and on standard input, for each part, a line
// "NAME COUNT" and then COUNT lines of "SCORED LENGTH TOKEN...". Prints each part's loss and seconds as JSON.
#include <llama.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <string>
#include <vector>

constexpr int CONTEXT = 1024, NEW_TOKENS = 64, SEQUENCES = 20;

struct Row {
    int scored;
    std::vector<llama_token> tokens;
};

static void add(llama_batch &batch, llama_token token, int position, int sequence, bool wanted) {
    const int at = batch.n_tokens++;
    batch.token[at] = token, batch.pos[at] = position, batch.logits[at] = wanted;
    batch.n_seq_id[at] = 1, batch.seq_id[at][0] = sequence;
}

static double score(llama_context *context, llama_batch &batch, const std::vector<Row> &rows, int vocabulary, int threads) {
    double total = 0;
    for (const Row &row : rows) {
        const int length = row.tokens.size() - 1, first = length - row.scored;
        llama_memory_clear(llama_get_memory(context), false);
        batch.n_tokens = 0;
        for (int at = 0; at < length; at++) add(batch, row.tokens[at], at, 0, at >= first);
        if (llama_decode(context, batch)) std::abort();
        const float *all = llama_get_logits(context);
#pragma omp parallel for reduction(+ : total) num_threads(threads)
        for (int at = first; at < length; at++) {
            const float *logits = all + size_t(at - first) * vocabulary;
            float largest = logits[0], sum = 0;
            for (int token = 0; token < vocabulary; token++) largest = std::max(largest, logits[token]);
            for (int token = 0; token < vocabulary; token++) sum += std::exp(std::max(logits[token] - largest, -80.f));
            total += largest + std::log(sum) - logits[row.tokens[at + 1]];
        }
    }
    return total;
}

static void generate(llama_context *context, llama_batch &batch, const std::vector<Row> &rows, int vocabulary) {
    std::vector<int> last;
    batch.n_tokens = 0;
    for (const Row &row : rows) {
        for (size_t at = 0; at < row.tokens.size(); at++) add(batch, row.tokens[at], at, last.size(), at + 1 == row.tokens.size());
        last.push_back(batch.n_tokens - 1);
    }
    for (int step = 0; step < NEW_TOKENS; step++) {
        if (llama_decode(context, batch)) std::abort();
        batch.n_tokens = 0;
        for (size_t sequence = 0; sequence < rows.size(); sequence++) {
            const float *logits = llama_get_logits_ith(context, last[sequence]);
            add(batch, std::max_element(logits, logits + vocabulary) - logits, rows[sequence].tokens.size() + step, sequence, true);
            last[sequence] = sequence;
        }
    }
}

int main(int, char **arguments) {
    llama_log_set([](ggml_log_level level, const char *text, void *) { std::cerr << (level == GGML_LOG_LEVEL_ERROR ? text : ""); }, nullptr);
    llama_backend_init();
    llama_model_params placing = llama_model_default_params();
    placing.n_gpu_layers = 0;
    llama_model *model = llama_model_load_from_file(arguments[1], placing);
    if (!model) return 1;
    const int threads = std::stoi(arguments[2]), vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_batch batch = llama_batch_init(CONTEXT, 0, 1);
    std::string name;
    std::cout.precision(10);
    std::cout << "{\"imported_at\": null";
    for (size_t count; std::cin >> name >> count;) {
        std::vector<Row> rows(count);
        for (Row &row : rows) {
            std::cin >> row.scored >> count;
            row.tokens.resize(count);
            for (llama_token &token : row.tokens) std::cin >> token;
        }
        const bool generating = name == "prompts";
        llama_context_params sizes = llama_context_default_params();
        sizes.n_seq_max = generating ? SEQUENCES : 1, sizes.n_ctx = generating ? SEQUENCES * 256 : CONTEXT;
        sizes.n_batch = CONTEXT, sizes.n_threads = sizes.n_threads_batch = threads;
        llama_context *context = llama_init_from_model(model, sizes);
        const auto start = std::chrono::steady_clock::now();
        if (generating) generate(context, batch, rows, vocabulary);
        else std::cout << ", \"" << name << "_nats\": " << score(context, batch, rows, vocabulary, threads);
        std::cout << ", \"" << name << "\": " << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        llama_free(context);
    }
    std::cout << "}\n";
}
