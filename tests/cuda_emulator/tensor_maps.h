// The driver's calls that make tensor maps, with the limits that its manual states.
#pragma once

namespace {

constexpr int UINT16 = 1;
constexpr int SWIZZLE_128B = 3;

// Whether it is a tensor that hopper.h can read.
bool describe(TensorMap& map, int type, u32 rank, const u16* data, const u64* dims,
              const u64* strides, int swizzle) {
    map = {data};
    map.rank = rank;
    bool is_valid = type == UINT16 && swizzle == SWIZZLE_128B && (size_t)&map % 64 == 0 &&
                    (size_t)data % 16 == 0 && dims[0] % 8 == 0;
    for (u32 axis = 0; axis < rank; axis++) {
        map.dims[axis] = dims[axis];
        map.strides[axis] = axis == 0 ? 1 : strides[axis - 1] / 2;
        is_valid &= dims[axis] > 0 && (axis == 0 || strides[axis - 1] % 16 == 0);
    }
    return is_valid;
}

}  // namespace

extern "C" int cuTensorMapEncodeTiled(TensorMap* map, int type, u32 rank, const u16* data,
                                      const u64* dims, const u64* strides, const u32* box,
                                      const u32*, int, int swizzle) {
    LOCK_DRIVER_IN_CONTEXT();
    const bool is_valid = describe(*map, type, rank, data, dims, strides, swizzle);
    map->axis = std::max_element(box + 1, box + rank) - box;
    map->rows = box[map->axis];
    return is_valid && box[0] == 64 && map->rows <= 256 ? SUCCESS : INVALID_VALUE;
}

extern "C" int cuTensorMapEncodeIm2col(TensorMap* map, int type, u32 rank, const u16* data,
                                       const u64* dims, const u64* strides, const int* lower,
                                       const int* upper, u32 channels, u32 pixels, const u32* steps,
                                       int, int swizzle) {
    LOCK_DRIVER_IN_CONTEXT();
    bool is_valid = rank == 5 && describe(*map, type, rank, data, dims, strides, swizzle);
    map->rows = pixels;
    for (int axis = 0; axis < 3; axis++) {
        map->lower_corner[axis] = lower[axis];
        map->upper_corner[axis] = upper[axis];
        map->steps[axis] = steps[axis + 1];
        is_valid &= min(lower[axis], upper[axis]) >= -16 && max(lower[axis], upper[axis]) < 16;
        is_valid &= steps[axis + 1] <= 8;
    }
    return is_valid && channels == 64 ? SUCCESS : INVALID_VALUE;
}
