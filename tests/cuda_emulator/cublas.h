// A stand-in for the part of cuBLASLt that the executor calls, with column-major matrices as its
// manual describes them. driver.cpp includes it.

namespace {

constexpr int CUDA_R_32F = 0;
constexpr int CUDA_R_16F = 2;
constexpr int CUBLAS_COMPUTE_32F = 68;
constexpr int CUBLASLT_MATMUL_DESC_TRANSA = 3;
constexpr int CUBLAS_STATUS_INVALID_VALUE = 7;

struct MatrixLayout {
    int type;
    u64 rows, columns;
    i64 leading_dimension;

    float load(const void* data, u64 row, u64 column) const {
        const u16 bits = ((const u16*)data)[column * leading_dimension + row];
        return type == CUDA_R_16F ? to_float(f16{bits}) : to_float(bf16{bits});
    }

    void store(void* data, u64 row, u64 column, float value) const {
        const i64 index = column * leading_dimension + row;
        if (type == CUDA_R_32F) return from_float(value, ((float*)data)[index]);
        if (type == CUDA_R_16F) return from_float(value, ((f16*)data)[index]);
        from_float(value, ((bf16*)data)[index]);
    }
};

struct MatmulOperation {
    bool transposes_a = false;
};

}  // namespace

extern "C" {

int cublasLtCreate(void** out) {
    LOCK_DRIVER_IN_CONTEXT();
    return create_handle(out, new int);
}

int cublasLtDestroy(int* handle) {
    LOCK_DRIVER();
    return destroy_handle(handle);
}

int cublasLtMatmulDescCreate(void** out, int compute_type, int scale_type) {
    LOCK_DRIVER();
    if (compute_type != CUBLAS_COMPUTE_32F || scale_type != CUDA_R_32F) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    return create_handle(out, new MatmulOperation);
}

int cublasLtMatmulDescSetAttribute(MatmulOperation* operation, int attribute, int* value, size_t) {
    operation->transposes_a = *value;
    return attribute == CUBLASLT_MATMUL_DESC_TRANSA ? SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

int cublasLtMatmulDescDestroy(MatmulOperation* operation) {
    LOCK_DRIVER();
    return destroy_handle(operation);
}

int cublasLtMatrixLayoutCreate(void** out, int type, u64 rows, u64 columns, i64 leading_dimension) {
    LOCK_DRIVER();
    return create_handle(out, new MatrixLayout{type, rows, columns, leading_dimension});
}

int cublasLtMatrixLayoutDestroy(MatrixLayout* layout) {
    LOCK_DRIVER();
    return destroy_handle(layout);
}

int cublasLtMatmul(void*, MatmulOperation* operation, float* alpha, void* a, MatrixLayout* a_layout,
                   void* b, MatrixLayout* b_layout, float* beta, void*, void*, void* d,
                   MatrixLayout* d_layout, void*, void*, size_t, void* stream) {
    LOCK_DRIVER();
    const bool shapes_agree = a_layout->rows == b_layout->rows &&
                              a_layout->columns == d_layout->rows &&
                              b_layout->columns == d_layout->columns;
    if (!operation->transposes_a || !shapes_agree || *alpha != 1.f || *beta != 0.f) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    return enqueue(stream, [=, left = *a_layout, right = *b_layout, out = *d_layout] {
        for (u64 i = 0; i < out.rows * out.columns; i++) {
            float sum = 0.f;
            for (u64 k = 0; k < left.rows; k++) {
                sum += left.load(a, k, i % out.rows) * right.load(b, k, i / out.rows);
            }
            out.store(d, i % out.rows, i / out.rows, sum);
        }
    });
}

}  // extern "C"
