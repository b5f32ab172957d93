/* Rust's standard library needs this function of Windows 10, which Wine 8 lacks. */
#include <windows.h>
/* This follows windows.h. */
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) {
    return RtlGenRandom(data, (ULONG)size);
}
