/* Frees the DLL's TLS indexes when it is unloaded. build.rs has the linker send its calls here.
 *
 * With MinGW, Rust takes an index for each thread-local variable and never frees it. A process has
 * 1,088, so a host that reloaded the plugin a few dozen times would be aborted.
 */
#include <windows.h>

#define INDEXES 1088

extern DWORD(WINAPI* __real___imp_TlsAlloc)(void);
extern BOOL(WINAPI* __real___imp_TlsFree)(DWORD);

static char is_ours[INDEXES];

DWORD WINAPI __wrap_TlsAlloc(void) {
    const DWORD index = __real___imp_TlsAlloc();
    if (index < INDEXES) {
        is_ours[index] = 1;
    }
    return index;
}

BOOL WINAPI __wrap_TlsFree(DWORD index) {
    if (index < INDEXES) {
        is_ours[index] = 0;
    }
    return __real___imp_TlsFree(index);
}

DWORD(WINAPI* __wrap___imp_TlsAlloc)(void) = __wrap_TlsAlloc;
BOOL(WINAPI* __wrap___imp_TlsFree)(DWORD) = __wrap_TlsFree;

/* The loader has by now run the TLS callback in which Rust drops its variables. */
__attribute__((destructor)) static void free_indexes(void) {
    for (DWORD index = 0; index < INDEXES; index++) {
        if (is_ours[index]) {
            __wrap_TlsFree(index);
        }
    }
}
