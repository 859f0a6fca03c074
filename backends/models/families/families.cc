#include "backends/models/families/families.h"

namespace loraplex {

// The other files of this folder define these.
extern const Family kGemma2;
extern const Family kGemma3;
extern const Family kGemma3Text;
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
extern const Family kQwen3Moe;
extern const Family kSmolLm3;

std::span<const Family* const> Families() {
  static constexpr const Family* kAll[] = {
      &kGemma2,            //
      &kGemma3,            //
      &kGemma3Text,        //
      &kGranite,           //
      &kGraniteMoe,        //
      &kGraniteMoeHybrid,  //
      &kLlama,             //
      &kMinistral3,        //
      &kMistral,           //
      &kMistral3,          //
      &kMixtral,           //
      &kOlmo2,             //
      &kOlmo3,             //
      &kPhi3,              //
      &kQwen2,             //
      &kQwen2Moe,          //
      &kQwen3,             //
      &kQwen3Moe,          //
      &kSmolLm3,           //
  };
  return kAll;
}

}  // namespace loraplex
