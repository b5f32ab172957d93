// Conversions between f32 and the narrow formats, as the GPU's instructions round them.
#pragma once
#include "fibers.h"

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

inline float __uint_as_float(u32 bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

inline u32 __float_as_uint(float x) {
    u32 bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

constexpr u32 F16_SIGN = 0x8000;
constexpr u32 F16_MIN_NORMAL = 0x0400;
constexpr u32 F16_INFINITY = 0x7C00;
constexpr u32 F16_NAN = 0x7E00;
constexpr u32 BF16_NAN = 0x7FC0;
// The difference between the exponent biases of f32 and f16, in an f32's exponent field.
constexpr u32 EXPONENT_REBIAS = (127 - 15) << 23;

inline float decode(f16 x) {
    const u32 magnitude = x.bits & ~F16_SIGN;
    float value;
    if (magnitude > F16_INFINITY) {
        value = NAN;
    } else if (magnitude == F16_INFINITY) {
        value = INFINITY;
    } else if (magnitude < F16_MIN_NORMAL) {
        value = magnitude * 0x1p-24f;
    } else {
        value = __uint_as_float((magnitude << 13) + EXPONENT_REBIAS);
    }
    return x.bits & F16_SIGN ? -value : value;
}

// Its branches would take half of the emulator's time.
static const std::vector<float> F16_VALUES = [] {
    std::vector<float> values;
    for (u32 bits = 0; bits <= 0xFFFF; bits++) values.push_back(decode(f16{(u16)bits}));
    return values;
}();

inline float to_float(f16 x) { return F16_VALUES[x.bits]; }

// The kernels' sources define it.
inline float to_float(bf16 x);

// Rounds to nearest, ties to even.
inline void from_float(float x, f16& y) {
    u32 magnitude;
    if (std::isnan(x)) {
        magnitude = F16_NAN;
    } else if (fabsf(x) < 0x1p-14f) {
        magnitude = (u32)nearbyintf(fabsf(x) * 0x1p24f);
    } else {
        const u32 bits = __float_as_uint(fabsf(x));
        const u32 rounded = (bits - EXPONENT_REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13;
        magnitude = std::min(rounded, F16_INFINITY);
    }
    y.bits = (__float_as_uint(x) >> 16 & F16_SIGN) | magnitude;
}

// Rounds to nearest, ties to even.
inline void from_float(float x, bf16& y) {
    const u32 bits = __float_as_uint(x);
    y.bits = std::isnan(x) ? BF16_NAN : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class T> u32 pack_pair(T, float low, float high) {
    T first, second;
    from_float(low, first);
    from_float(high, second);
    return first.bits | (u32)second.bits << 16;
}

// E4M3 has a bias of 7, subnormals, no infinity, and NaN where all else is set.
inline float e4m3_to_float(u8 code) {
    const int exponent = code >> 3 & 15;
    const int mantissa = code & 7;
    float value = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
    if ((code & 127) == 127) value = NAN;
    return code & 128 ? -value : value;
}

// Rounds to nearest, ties to even, and saturates.
inline u32 float_to_e4m3(float x) {
    if (std::isnan(x)) return 127;
    const float magnitude = std::min(fabsf(x), 448.f);
    const int exponent = magnitude < 0x1p-6f ? -6 : ilogbf(magnitude);
    const int code = 8 * (exponent + 6) + (int)nearbyintf(ldexpf(magnitude, 3 - exponent));
    return code | (std::signbit(x) ? 128 : 0);
}

inline u32 pack_fp8_pair(float low, float high) {
    return float_to_e4m3(low) | float_to_e4m3(high) << 8;
}
