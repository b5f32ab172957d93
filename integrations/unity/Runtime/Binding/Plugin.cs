using System;
using System.Collections.Generic;

namespace Rushlight
{
    // A plugin's interfaces. The core runs for as long as any of these lives.
    sealed class Plugin : IDisposable
    {
        // The core is not thread safe.
        public static readonly object CoreLock = new object();
        static int coreUsers;

        readonly Nvigi.PluginId id;
        readonly List<IntPtr> interfaces = new List<IntPtr>();
        bool isDisposed;

        public Plugin(Nvigi.PluginId id)
        {
            this.id = id;
            lock (CoreLock)
            {
                if (coreUsers == 0)
                {
                    var preferences = new Nvigi.Preferences
                    {
                        header = Nvigi.Header(Nvigi.Preferences.TypeId),
                        showConsole = 1,
                        logLevel = 1,
                    };
                    RushlightException.Check(Nvigi.nvigiInit(ref preferences, IntPtr.Zero, Nvigi.SdkVersion), "start");
                }
                coreUsers++;
            }
        }

        public T Load<T>(string typeId)
        {
            var type = new Guid(typeId);
            lock (CoreLock)
            {
                uint result = Nvigi.nvigiLoadInterface(id, ref type, 1, out IntPtr loaded, IntPtr.Zero);
                RushlightException.Check(result, "use that back end");
                interfaces.Add(loaded);
                return Nvigi.Read<T>(loaded);
            }
        }

        public void Dispose()
        {
            lock (CoreLock)
            {
                if (isDisposed)
                {
                    return;
                }
                isDisposed = true;
                foreach (IntPtr loaded in interfaces)
                {
                    Nvigi.nvigiUnloadInterface(id, loaded);
                }
                if (--coreUsers == 0)
                {
                    Nvigi.nvigiShutdown();
                }
            }
        }
    }
}
