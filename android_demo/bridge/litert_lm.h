// The functions of LiteRT-LM 0.18.1's C API that the bridge calls. Its wheels have no header.
// Later versions return status codes where this one returns values, so check each of these before you upgrade.
#include <stdbool.h>
#include <stddef.h>

typedef void *Handle;

enum { MODALITY_VISION = 1, MODALITY_AUDIO = 2 };
enum { SAMPLER_TOP_K = 1, SAMPLER_TOP_P = 2, SAMPLER_GREEDY = 3 };
enum { INPUT_TEXT = 0 };

void litert_lm_set_min_log_level(int level);
void litert_lm_clear_last_error(void);
const char *litert_lm_get_last_error_message(void);

Handle litert_lm_loaded_file_create(const char *path);
bool litert_lm_loaded_file_supports_input_modality(Handle file, int modality);
unsigned litert_lm_loaded_file_max_context_tokens(Handle file);
bool litert_lm_loaded_file_supports_thinking(Handle file);
bool litert_lm_loaded_file_has_speculative_decoding_support(Handle file);
int litert_lm_loaded_file_sampler_type(Handle file);
float litert_lm_loaded_file_sampler_temperature(Handle file);
int litert_lm_loaded_file_sampler_top_k(Handle file);
float litert_lm_loaded_file_sampler_top_p(Handle file);
void litert_lm_loaded_file_delete(Handle file);

Handle litert_lm_engine_settings_create(const char *path, const char *backend, const char *vision, const char *audio);
void litert_lm_engine_settings_enable_benchmark(Handle settings);
void litert_lm_engine_settings_set_max_num_tokens(Handle settings, int tokens);
void litert_lm_engine_settings_set_num_threads(Handle settings, int threads);
void litert_lm_engine_settings_set_cache_dir(Handle settings, const char *path);
void litert_lm_engine_settings_set_enable_speculative_decoding(Handle settings, bool enable);
void litert_lm_engine_settings_delete(Handle settings);

Handle litert_lm_engine_create(Handle settings);
void litert_lm_engine_delete(Handle engine);
Handle litert_lm_engine_get_start_token(Handle engine);
void litert_lm_token_union_delete(Handle token);
Handle litert_lm_engine_tokenize(Handle engine, const char *text);
const int *litert_lm_tokenize_result_get_tokens(Handle result);
size_t litert_lm_tokenize_result_get_num_tokens(Handle result);
void litert_lm_tokenize_result_delete(Handle result);
Handle litert_lm_engine_detokenize(Handle engine, const int *ids, size_t count);
const char *litert_lm_detokenize_result_get_string(Handle result);
void litert_lm_detokenize_result_delete(Handle result);

Handle litert_lm_sampler_params_create(int type);
void litert_lm_sampler_params_set_temperature(Handle sampler, float temperature);
void litert_lm_sampler_params_set_top_k(Handle sampler, int k);
void litert_lm_sampler_params_set_top_p(Handle sampler, float p);
void litert_lm_sampler_params_set_seed(Handle sampler, int seed);
void litert_lm_sampler_params_delete(Handle sampler);

Handle litert_lm_session_config_create(void);
void litert_lm_session_config_set_sampler_params(Handle config, Handle sampler);
void litert_lm_session_config_set_apply_prompt_template(Handle config, bool apply);
void litert_lm_session_config_set_max_output_tokens(Handle config, int tokens);
void litert_lm_session_config_delete(Handle config);

Handle litert_lm_engine_create_session(Handle engine, Handle config);
Handle litert_lm_input_data_create(int type, const void *data, size_t size);
void litert_lm_input_data_delete(Handle input);
Handle litert_lm_session_generate_content(Handle session, Handle *inputs, size_t count);
void litert_lm_responses_delete(Handle responses);
Handle litert_lm_session_get_benchmark_info(Handle session);
void litert_lm_session_delete(Handle session);

Handle litert_lm_conversation_config_create(void);
void litert_lm_conversation_config_set_session_config(Handle config, Handle session_config);
void litert_lm_conversation_config_set_messages(Handle config, const char *json);
void litert_lm_conversation_config_set_filter_channel_content_from_kv_cache(Handle config, bool filter);
void litert_lm_conversation_config_delete(Handle config);

Handle litert_lm_repetition_penalty_config_create(void);
void litert_lm_repetition_penalty_config_set_repetition_penalty(Handle config, float penalty);
void litert_lm_repetition_penalty_config_delete(Handle config);
Handle litert_lm_no_repeat_ngram_config_create(void);
void litert_lm_no_repeat_ngram_config_set_no_repeat_ngram_size(Handle config, int size);
void litert_lm_no_repeat_ngram_config_delete(Handle config);
Handle litert_lm_conversation_optional_args_create(void);
void litert_lm_conversation_optional_args_set_repetition_penalty_config(Handle options, Handle config);
void litert_lm_conversation_optional_args_set_no_repeat_ngram_config(Handle options, Handle config);
void litert_lm_conversation_optional_args_set_max_output_tokens(Handle options, int tokens);
void litert_lm_conversation_optional_args_delete(Handle options);

Handle litert_lm_conversation_create(Handle engine, Handle config);
int litert_lm_conversation_send_message_stream(Handle conversation, const char *json, const char *extra_context,
                                               Handle options, void (*callback)(void *data, Handle chunk), void *data);
void litert_lm_conversation_cancel_process(Handle conversation);
int litert_lm_conversation_get_token_count(Handle conversation);
Handle litert_lm_conversation_get_benchmark_info(Handle conversation);
void litert_lm_conversation_delete(Handle conversation);

const char *litert_lm_stream_chunk_get_text(Handle chunk);
const char *litert_lm_stream_chunk_get_error(Handle chunk);
bool litert_lm_stream_chunk_is_final(Handle chunk);

int litert_lm_benchmark_info_get_num_prefill_turns(Handle info);
int litert_lm_benchmark_info_get_prefill_token_count_at(Handle info, int turn);
double litert_lm_benchmark_info_get_prefill_tokens_per_sec_at(Handle info, int turn);
int litert_lm_benchmark_info_get_num_decode_turns(Handle info);
int litert_lm_benchmark_info_get_decode_token_count_at(Handle info, int turn);
double litert_lm_benchmark_info_get_decode_tokens_per_sec_at(Handle info, int turn);
void litert_lm_benchmark_info_delete(Handle info);
