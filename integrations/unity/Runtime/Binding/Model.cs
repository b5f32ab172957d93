using System;

namespace Rushlight
{
    /// <summary>A loaded model. It runs one job at a time.</summary>
    public sealed class Model : IDisposable
    {
        static readonly object CoreLock = new object();
        static int coreUsers;

        readonly Nvigi.PluginId plugin;
        IntPtr inference;
        IntPtr polled;
        Job job;
        bool usesCore;

        internal IntPtr Instance;
        internal Nvigi.IPolledInferenceInterface Polled;

        /// <summary>Loads it and warms it up, which takes seconds. Any thread may do that.</summary>
        public Model(ModelSettings settings)
        {
            plugin = Nvigi.PluginOf(settings.Backend);
            try
            {
                AcquireCore();
                Polled = Nvigi.Read<Nvigi.IPolledInferenceInterface>(polled);
                using (var native = new NativeMemory())
                {
                    var functions = Nvigi.Read<Nvigi.InferenceInterface>(inference);
                    uint result = functions.createInstance(CreationParameters(native, settings), out Instance);
                    RushlightException.Check(result, "load the model " + settings.Guid);
                }
            }
            catch
            {
                Dispose();
                throw;
            }
        }

        /// <summary>Starts a picture, or a whole material, in place of any earlier job.</summary>
        public Job Start(Request request, MaterialSettings material = null)
        {
            if (Instance == IntPtr.Zero)
            {
                throw new ObjectDisposedException(nameof(Model));
            }
            job?.Dispose();
            job = new Job(this, request, material);
            return job;
        }

        public void Dispose()
        {
            job?.Dispose();
            if (Instance != IntPtr.Zero)
            {
                Nvigi.Read<Nvigi.InferenceInterface>(inference).destroyInstance(Instance);
                Instance = IntPtr.Zero;
            }
            ReleaseCore();
        }

        void AcquireCore()
        {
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
                    uint result = Nvigi.nvigiInit(ref preferences, IntPtr.Zero, Nvigi.SdkVersion);
                    RushlightException.Check(result, "start");
                }
                coreUsers++;
                usesCore = true;
                inference = LoadInterface(Nvigi.InferenceInterface.TypeId);
                polled = LoadInterface(Nvigi.IPolledInferenceInterface.TypeId);
            }
        }

        void ReleaseCore()
        {
            lock (CoreLock)
            {
                if (!usesCore)
                {
                    return;
                }
                foreach (IntPtr loaded in new[] { polled, inference })
                {
                    if (loaded != IntPtr.Zero)
                    {
                        Nvigi.nvigiUnloadInterface(plugin, loaded);
                    }
                }
                usesCore = false;
                if (--coreUsers == 0)
                {
                    Nvigi.nvigiShutdown();
                }
            }
        }

        IntPtr LoadInterface(string typeId)
        {
            var type = new Guid(typeId);
            uint result = Nvigi.nvigiLoadInterface(plugin, ref type, 1, out IntPtr loaded, IntPtr.Zero);
            RushlightException.Check(result, "use that back end");
            return loaded;
        }

        static IntPtr CreationParameters(NativeMemory native, ModelSettings settings)
        {
            int cores = Environment.ProcessorCount;
            IntPtr common = native.Struct(new Nvigi.CommonCreationParameters
            {
                header = Nvigi.Header(Nvigi.CommonCreationParameters.TypeId),
                numThreads = 1,
                vramBudgetMB = ulong.MaxValue,
                modelGUID = native.Utf8(settings.Guid),
                utf8PathToModels = native.Utf8(settings.Repository),
            });
            return native.Struct(new Nvigi.SDCreationParameters
            {
                header = Nvigi.Header(Nvigi.SDCreationParameters.TypeId, common),
                width = settings.Width,
                height = settings.Height,
                nThreads = settings.Threads > 0 ? settings.Threads : cores - cores / 4,
                flashAttention = 1,
                maxVRAM = native.Utf8(settings.MaxVram),
                enableMmap = 1,
            });
        }
    }
}
