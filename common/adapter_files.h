// Names the files in an adapter's folder.

#ifndef LORAPLEX_COMMON_ADAPTER_FILES_H_
#define LORAPLEX_COMMON_ADAPTER_FILES_H_

namespace loraplex {

// Every adapter has these two files, and an executor reads no other.
inline constexpr char kAdapterConfigFile[] = "adapter_config.json";
inline constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";
inline constexpr const char* kRequiredAdapterFiles[] = {kAdapterConfigFile, kAdapterWeightsFile};

// sentence-transformers saves these files, which say how a folder embeds a text. The others count
// only beside the first.
inline constexpr char kModulesFile[] = "modules.json";
inline constexpr char kPromptsFile[] = "config_sentence_transformers.json";
inline constexpr char kTransformerModuleFile[] = "sentence_bert_config.json";
inline constexpr char kPoolingModuleFile[] = "1_Pooling/config.json";
inline constexpr char kNormalizeModuleFile[] = "2_Normalize/config.json";
inline constexpr const char* kFilesBesideModules[] = {kPromptsFile, kTransformerModuleFile,
                                                      kPoolingModuleFile, kNormalizeModuleFile};

// These are all the files that can affect an adapter's answers.
inline constexpr const char* kAdapterFiles[] = {kAdapterConfigFile,
                                                kAdapterWeightsFile,
                                                "tokenizer.json",
                                                "tokenizer_config.json",
                                                "added_tokens.json",
                                                "special_tokens_map.json",
                                                "chat_template.jinja",
                                                "chat_template.json",
                                                "additional_chat_templates/tool_use.jinja",
                                                "config.json",
                                                "generation_config.json",
                                                kModulesFile,
                                                kPromptsFile,
                                                kTransformerModuleFile,
                                                kPoolingModuleFile,
                                                kNormalizeModuleFile};

// The server adds this file to the folder of an upload. Other nodes cannot be expected to see such
// a folder, so the leader sends them its files.
inline constexpr char kUploadRecordFile[] = "loraplex-upload.json";

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_ADAPTER_FILES_H_
