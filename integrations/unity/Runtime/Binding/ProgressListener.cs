using System;
using System.Runtime.InteropServices;

namespace Rushlight
{
    // A C progress callback. It lives until Dispose.
    sealed class ProgressListener : IDisposable
    {
        // IL2CPP knows a function that native code calls by this attribute's name.
        sealed class MonoPInvokeCallbackAttribute : Attribute
        {
            public MonoPInvokeCallbackAttribute(Type signature) { }
        }

        delegate byte Callback(IntPtr progress, IntPtr userData);

        static readonly Callback Trampoline = Report;
        public static readonly IntPtr Function = Marshal.GetFunctionPointerForDelegate(Trampoline);

        readonly Action<Nvigi.Progress> listen;
        GCHandle handle;

        // If it throws, the work is cancelled.
        public ProgressListener(Action<Nvigi.Progress> listen)
        {
            this.listen = listen;
            handle = GCHandle.Alloc(this);
        }

        public IntPtr UserData => GCHandle.ToIntPtr(handle);

        public Exception Thrown { get; private set; }

        [MonoPInvokeCallback(typeof(Callback))]
        static byte Report(IntPtr progress, IntPtr userData)
        {
            var listener = (ProgressListener)GCHandle.FromIntPtr(userData).Target;
            try
            {
                listener.listen(Nvigi.Read<Nvigi.Progress>(progress));
                return 1;
            }
            catch (Exception error)
            {
                // It must not unwind through the library.
                listener.Thrown = error;
                return 0;
            }
        }

        public void Dispose()
        {
            if (handle.IsAllocated)
            {
                handle.Free();
            }
        }
    }
}
