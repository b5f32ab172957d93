using System;
using System.Runtime.ExceptionServices;
using System.Threading;

namespace Rushlight
{
    /// <summary>A loaded model. It runs one job at a time.</summary>
    public sealed class Model : IDisposable
    {
        readonly Plugin plugin;
        readonly Nvigi.InferenceInterface inference;
        Job job;

        internal IntPtr Instance;
        internal readonly Nvigi.IPolledInferenceInterface Polled;

        /// <summary>
        /// Loads it and warms it up, which takes seconds. Any thread may do that, and `onProgress` gets
        /// the fraction on that thread.
        /// </summary>
        public Model(ModelSettings settings, Action<float> onProgress = null,
            CancellationToken cancellation = default(CancellationToken))
        {
            plugin = new Plugin(Nvigi.PluginOf(settings.Backend));
            try
            {
                inference = plugin.Load<Nvigi.InferenceInterface>(Nvigi.InferenceInterface.TypeId);
                Polled = plugin.Load<Nvigi.IPolledInferenceInterface>(Nvigi.IPolledInferenceInterface.TypeId);
                Load(settings, progress =>
                {
                    cancellation.ThrowIfCancellationRequested();
                    onProgress?.Invoke(progress.fraction);
                });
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
            return StartJob(request, native => material == null ? IntPtr.Zero : native.Material(material));
        }

        /// <summary>Starts a video of the model's size, in place of any earlier job.</summary>
        public Job StartVideo(Request request, VideoSettings video)
        {
            return StartJob(request, native => native.Video(video));
        }

        /// <summary>Replaces the memory budget. A running job keeps to it from its next step.</summary>
        public void SetMaxVram(string maxVram)
        {
            CheckNotDisposed();
            using (var native = new NativeMemory())
            {
                RushlightException.Check(Nvigi.rushlightSetMaxVRAM(Instance, native.Utf8(maxVram)), "set the budget");
            }
        }

        /// <summary>It holds for the next jobs of every model, for as long as any is loaded.</summary>
        public void SetScheduling(GpuScheduling mode)
        {
            CheckNotDisposed();
            using (var hardware = new Plugin(Nvigi.HwiCommon))
            {
                uint result = hardware.Load<Nvigi.IHWICommon>(Nvigi.IHWICommon.TypeId).setMode(mode);
                RushlightException.Check(result, "set the scheduling");
            }
        }

        public void Dispose()
        {
            job?.Dispose();
            if (Instance != IntPtr.Zero)
            {
                inference.destroyInstance(Instance);
                Instance = IntPtr.Zero;
            }
            plugin.Dispose();
        }

        void Load(ModelSettings settings, Action<Nvigi.Progress> listen)
        {
            using (var native = new NativeMemory())
            using (var listener = new ProgressListener(listen))
            {
                IntPtr budget = native.Budget(settings.LoadingBudget, false, IntPtr.Zero);
                IntPtr parameters = native.Creation(settings, native.Loading(listener, budget));
                uint result = inference.createInstance(parameters, out Instance);
                if (listener.Thrown != null)
                {
                    ExceptionDispatchInfo.Capture(listener.Thrown).Throw();
                }
                RushlightException.Check(result, "load the model " + settings.Guid);
            }
        }

        Job StartJob(Request request, Func<NativeMemory, IntPtr> writeKind)
        {
            CheckNotDisposed();
            job?.Dispose();
            job = new Job(this, request, writeKind);
            return job;
        }

        void CheckNotDisposed()
        {
            if (Instance == IntPtr.Zero)
            {
                throw new ObjectDisposedException(nameof(Model));
            }
        }
    }
}
