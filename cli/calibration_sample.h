#ifndef LORAPLEX_CLI_CALIBRATION_SAMPLE_H_
#define LORAPLEX_CLI_CALIBRATION_SAMPLE_H_

#include <string_view>

namespace loraplex {

// The text on which --quantize=w8a8 calibrates the model, unless the user gives one. It has to
// activate the channels that carry outliers, so it mixes chat, prose, code, numbers and languages.
inline constexpr std::string_view kCalibrationSample = R"(<|im_start|>system
You are a helpful assistant. Answer briefly.<|im_end|>
<|im_start|>user
Why does my bread come out flat? I let it rise for 2 hours, and it's still dense!<|im_end|>
<|im_start|>assistant
The usual causes are:

1. **Old yeast.** Stir a spoonful into warm water; it should foam within ten minutes.
2. **A cold kitchen.** Dough rises best at about 25 °C (77 °F).<|im_end|>

The ferry left before dawn, and by the time the fog lifted nobody could see the harbour. "Are you
sure this is the way?" she asked. The old man shrugged, folded his map, and said that he had never
been sure of anything; but the tide was with them, and that would have to do.

Photosynthesis converts light into chemical energy. In the first stage, water is split and oxygen
is released; in the second, carbon dioxide is fixed into sugars. The rate depends on temperature,
although above a certain point the enzymes involved begin to break down.

```python
def moving_average(values: list[float], window: int = 3) -> list[float]:
    if window <= 0:
        raise ValueError(f"bad window: {window}")
    return [sum(values[i : i + window]) / window for i in range(len(values) - window + 1)]
```

SELECT city, COUNT(*) AS orders FROM sales WHERE total > 19.99 GROUP BY city ORDER BY 2 DESC;
{"id": 4071, "name": "Blue kettle", "tags": ["kitchen", "sale"], "in_stock": true}

If 3x + 7 = 22, then x = 5. A train that covers 180 km in 1.5 hours averages 120 km/h.

COUNCIL APPROVES NEW BRIDGE
On Tuesday, 14 March, the council voted 9-4 to spend $12.6 million on the crossing, which opponents
called "a monument to wishful thinking". Under section 4(b) of the agreement, the contractor shall
be liable for any delay not caused by flooding.

lol no worries, see u tomorrow :) btw did you get my email??

Le marché ouvre à huit heures. Der Zug hat heute leider Verspätung. ¿Dónde está la biblioteca?
今天天气很好，我们去公园散步吧。
)";

}  // namespace loraplex

#endif  // LORAPLEX_CLI_CALIBRATION_SAMPLE_H_
