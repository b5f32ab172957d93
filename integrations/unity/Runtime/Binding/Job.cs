using System;
using System.Collections.Generic;
using System.Runtime.InteropServices;
using System.Threading;

namespace Rushlight
{
    /// <summary>
    /// Work in the background. It is polled, so none of the game's code is called from rushlight's threads.
    /// Disposing of it cancels it.
    /// </summary>
    public sealed class Job : IDisposable
    {
        readonly Model model;
        readonly Nvigi.InferenceInstance functions;
        readonly NativeMemory native = new NativeMemory();
        readonly ProgressListener previewListener;
        readonly IntPtr nativeStatus;
        // A batch's pictures but the last, which stays in the library's memory.
        readonly List<Picture> earlierPictures = new List<Picture>();
        IntPtr context;
        JobState state = JobState.Running;
        uint deliveredState;
        Picture preview;

        // `writeKind` gives the struct that makes it a material or a video, or null.
        internal Job(Model model, Request request, Func<NativeMemory, IntPtr> writeKind)
        {
            this.model = model;
            functions = Nvigi.Read<Nvigi.InferenceInstance>(model.Instance);
            try
            {
                previewListener = request.Previews ? new ProgressListener(KeepPreview) : null;
                nativeStatus = native.Struct(new Nvigi.Status { header = Nvigi.Header(Nvigi.Status.TypeId) });
                context = native.Struct(new Nvigi.InferenceExecutionContext
                {
                    header = Nvigi.Header(Nvigi.InferenceExecutionContext.TypeId),
                    instance = model.Instance,
                    inputs = native.Inputs(request),
                    runtimeParameters = native.Runtime(request, previewListener, writeKind(native)),
                });
                RushlightException.Check(functions.evaluateAsync(context), "start the job");
                UpdateStatus();
            }
            catch
            {
                Free();
                throw;
            }
        }

        /// <summary>Its progress and its seeds, as of the last poll.</summary>
        public JobStatus Status { get; private set; }

        /// <summary>How many of the batch have been made. They stay if a later one fails.</summary>
        public int PictureCount => earlierPictures.Count + (state == JobState.Done ? 1 : 0);

        /// <summary>Why it is Blocked or Failed, and otherwise null.</summary>
        public RushlightException Error { get; private set; }

        /// <summary>Allows one slice of work of this length, and returns at once.</summary>
        public void Tick(float milliseconds)
        {
            if (state == JobState.Running)
            {
                Nvigi.rushlightTick(model.Instance, Parameters.Microseconds(milliseconds));
            }
        }

        /// <summary>Never waits. A batch goes on to its next picture only when it is polled.</summary>
        public JobState Poll()
        {
            if (state != JobState.Running)
            {
                return state;
            }
            bool hasDelivery = model.Polled.getResults(context, 0, out deliveredState) == Nvigi.ResultOk;
            UpdateStatus();
            if (hasDelivery && deliveredState == Nvigi.StateDataPending)
            {
                earlierPictures.Add(Picture.Copy(FindOutput("image")));
                model.Polled.releaseResults(context, deliveredState);
            }
            else if (hasDelivery)
            {
                End();
            }
            return state;
        }

        /// <summary>
        /// Waits for the job to stop, and says whether this stopped it. If it had ended first, it keeps its
        /// state and its results.
        /// </summary>
        public bool Cancel()
        {
            if (state != JobState.Running)
            {
                return false;
            }
            functions.cancelAsyncEvaluation(context);
            model.Polled.getResults(context, 1, out deliveredState);
            UpdateStatus();
            End();
            return state == JobState.Cancelled;
        }

        /// <summary>The newest preview, or null if there has been none since the last call.</summary>
        public Picture TakePreview()
        {
            return Interlocked.Exchange(ref preview, null);
        }

        /// <summary>A picture of the batch. A material's is its albedo, and a video's its last frame.</summary>
        public Picture GetPicture(int index = 0)
        {
            return index == earlierPictures.Count ? Picture.Copy(Output("image")) : earlierPictures[index];
        }

        /// <summary>A Marigold model's roughness, as RGB. Its picture is the albedo.</summary>
        public Picture GetRoughness()
        {
            return Picture.Copy(Output("roughness"));
        }

        /// <summary>A Marigold model's metallic, likewise.</summary>
        public Picture GetMetallic()
        {
            return Picture.Copy(Output("metallic"));
        }

        /// <summary>The maps of a material's job that is done. Nothing is copied.</summary>
        public MaterialMaps GetMaterial()
        {
            return new MaterialMaps(this, Nvigi.Read<Nvigi.Material>(Output("material")));
        }

        /// <summary>The frames of a video's job that is done. Nothing is copied.</summary>
        public VideoFrames GetVideo()
        {
            return new VideoFrames(this, Nvigi.Read<Nvigi.Video>(Output("video")));
        }

        public void Dispose()
        {
            if (context == IntPtr.Zero)
            {
                return;
            }
            Cancel();
            model.Polled.releaseResults(context, deliveredState);
            Free();
        }

        internal void CheckNotDisposed()
        {
            if (context == IntPtr.Zero)
            {
                throw new ObjectDisposedException(nameof(Job));
            }
        }

        void Free()
        {
            previewListener?.Dispose();
            native.Dispose();
            context = IntPtr.Zero;
        }

        void KeepPreview(Nvigi.Progress progress)
        {
            if (progress.preview != IntPtr.Zero)
            {
                Volatile.Write(ref preview, Picture.Copy(progress.preview));
            }
        }

        void UpdateStatus()
        {
            Nvigi.rushlightGetStatus(model.Instance, nativeStatus);
            var status = Nvigi.Read<Nvigi.Status>(nativeStatus);
            Status = new JobStatus
            {
                Fraction = status.fraction,
                Stage = status.stage,
                PictureIndex = (int)status.picture,
                Seed = status.seed,
                VariationSeed = status.variationSeed,
            };
        }

        // Takes the state from the last delivery.
        void End()
        {
            state = StateOf(deliveredState);
            if (state == JobState.Blocked || state == JobState.Failed)
            {
                uint result = Nvigi.Read<Nvigi.Status>(nativeStatus).result;
                IntPtr message = nativeStatus + (int)Marshal.OffsetOf<Nvigi.Status>(nameof(Nvigi.Status.message));
                Error = new RushlightException(result, "finish the job", NativeMemory.ReadUtf8(message));
            }
        }

        static JobState StateOf(uint delivered)
        {
            switch (delivered)
            {
                case Nvigi.StateDone:
                    return JobState.Done;
                case Nvigi.StateBlocked:
                    return JobState.Blocked;
                case Nvigi.StateCancel:
                    return JobState.Cancelled;
                default:
                    return JobState.Failed;
            }
        }

        IntPtr Output(string key)
        {
            CheckNotDisposed();
            if (state != JobState.Done)
            {
                throw new InvalidOperationException(Error?.Message ?? "the job is not done", Error);
            }
            return FindOutput(key);
        }

        IntPtr FindOutput(string key)
        {
            IntPtr address = Nvigi.Read<Nvigi.InferenceExecutionContext>(context).outputs;
            var outputs = Nvigi.Read<Nvigi.InferenceDataSlotArray>(address);
            for (int index = 0; index < (int)outputs.count; index++)
            {
                int offset = index * Marshal.SizeOf<Nvigi.InferenceDataSlot>();
                var slot = Nvigi.Read<Nvigi.InferenceDataSlot>(outputs.items + offset);
                if (NativeMemory.ReadUtf8(slot.key) == key)
                {
                    return slot.data;
                }
            }
            throw new InvalidOperationException("the job has no " + key);
        }
    }
}
