#include "backends/models/families/families.h"

namespace loraplex {

// The other files of this folder define these.
extern const Family kDeepseekV3;
extern const Family kGemma2;
extern const Family kGemma3;
extern const Family kGemma3Text;
extern const Family kGemma4;
extern const Family kGemma4Text;
extern const Family kGemma4Unified;
extern const Family kGemma4UnifiedText;
extern const Family kGlm4Moe;
extern const Family kGlm4MoeLite;
extern const Family kGptOss;
extern const Family kGranite;
extern const Family kGraniteMoe;
extern const Family kGraniteMoeHybrid;
extern const Family kLlama;
extern const Family kMinistral3;
extern const Family kMistral;
extern const Family kMistral3;
extern const Family kMixtral;
extern const Family kOlmo2;
extern const Family kOlmo3;
extern const Family kPhi3;
extern const Family kQwen2;
extern const Family kQwen2Moe;
extern const Family kQwen3;
extern const Family kQwen35;
extern const Family kQwen35Moe;
extern const Family kQwen35MoeText;
extern const Family kQwen35Text;
extern const Family kQwen3Moe;
extern const Family kQwen3Next;
extern const Family kSmolLm3;

std::span<const Family* const> Families() {
  static constexpr const Family* kAll[] = {
      &kDeepseekV3,         //
      &kGemma2,             //
      &kGemma3,             //
      &kGemma3Text,         //
      &kGemma4,             //
      &kGemma4Text,         //
      &kGemma4Unified,      //
      &kGemma4UnifiedText,  //
      &kGlm4Moe,            //
      &kGlm4MoeLite,        //
      &kGptOss,             //
      &kGranite,            //
      &kGraniteMoe,         //
      &kGraniteMoeHybrid,   //
      &kLlama,              //
      &kMinistral3,         //
      &kMistral,            //
      &kMistral3,           //
      &kMixtral,            //
      &kOlmo2,              //
      &kOlmo3,              //
      &kPhi3,               //
      &kQwen2,              //
      &kQwen2Moe,           //
      &kQwen3,              //
      &kQwen35,             //
      &kQwen35Moe,          //
      &kQwen35MoeText,      //
      &kQwen35Text,         //
      &kQwen3Moe,           //
      &kQwen3Next,          //
      &kSmolLm3,            //
  };
  return kAll;
}

}  // namespace loraplex
