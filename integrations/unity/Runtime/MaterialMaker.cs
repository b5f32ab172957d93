using System;
using System.Threading;
using System.Threading.Tasks;
using UnityEngine;

namespace Rushlight
{
    /// <summary>Makes a seamless material from a prompt, in the background.</summary>
    [AddComponentMenu("Rushlight/Material Maker")]
    public sealed class MaterialMaker : MonoBehaviour
    {
        [Tooltip("A relative repository is in StreamingAssets. It is loaded once, when first needed.")]
        public ModelSettings Model = new ModelSettings
        {
            LoadingBudget = new FrameShare { SliceMs = 8, FrameMs = 16 },
        };
        public Request Request = new Request { Ticked = true };
        public MaterialSettings Settings = new MaterialSettings();
        [Tooltip("How long a ticked job works in each frame.")]
        public float FrameBudgetMs = 8;
        [Tooltip("A Standard, URP Lit or HDRP Lit material, which each result is a copy of.")]
        public Material Template;
        [Tooltip("It gets each finished material.")]
        public Renderer Target;
        public bool GenerateOnStart;

        /// <summary>The material and its textures are the listener's to destroy.</summary>
        public event Action<Material> MaterialReady;
        /// <summary>The model card's filter has withheld the material.</summary>
        public event Action Blocked;
        public event Action<string> Failed;

        readonly CancellationTokenSource destroyed = new CancellationTokenSource();
        Task<Model> loading;
        volatile float loadingProgress;
        Job job;
        bool isWaitingForModel;

        public bool IsBusy => isWaitingForModel || job != null;
        /// <summary>How much of the model is loaded, from 0 to 1.</summary>
        public float LoadingProgress => loadingProgress;
        /// <summary>How much of the latest material is made, from 0 to 1. It is 0 while the model loads.</summary>
        public float Progress { get; private set; }
        /// <summary>That of the last finished material.</summary>
        public long LastSeed { get; private set; } = -1;
        /// <summary>Why the last one was blocked, or failed.</summary>
        public string LastError { get; private set; } = "";

        /// <summary>Starts a material, in place of any unfinished one.</summary>
        public void Generate(string prompt)
        {
            Request.Prompt = prompt;
            Cancel();
            if (loading == null || loading.IsFaulted)
            {
                ModelSettings settings = Model.In(Application.streamingAssetsPath);
                loading = Task.Run(() => new Model(settings, fraction => loadingProgress = fraction, destroyed.Token));
            }
            Progress = 0;
            isWaitingForModel = true;
        }

        /// <summary>Drops any unfinished material. No event follows.</summary>
        public void Cancel()
        {
            job?.Dispose();
            job = null;
            isWaitingForModel = false;
        }

        void Start()
        {
            if (GenerateOnStart)
            {
                Generate(Request.Prompt);
            }
        }

        void Update()
        {
            if (isWaitingForModel && loading.IsCompleted)
            {
                isWaitingForModel = false;
                StartJob();
            }
            if (job == null)
            {
                return;
            }
            if (Request.Ticked)
            {
                job.Tick(FrameBudgetMs);
            }
            JobState state = job.Poll();
            Progress = job.Status.Fraction;
            if (state != JobState.Running)
            {
                Finish(state);
            }
        }

        void OnDestroy()
        {
            Cancel();
            destroyed.Cancel();
            loading?.ContinueWith(task => task.Result.Dispose(), TaskContinuationOptions.OnlyOnRanToCompletion);
        }

        void StartJob()
        {
            if (Template == null || Settings.Preset != Preset.Unity || !(Settings.Pack || Settings.Compress))
            {
                Fail("a material maker needs a template, the Unity preset and packing");
                return;
            }
            try
            {
                job = loading.GetAwaiter().GetResult().Start(Request, Settings);
            }
            catch (RushlightException error) when (error.IsBlocked)
            {
                Block(error.Message);
            }
            catch (Exception error)
            {
                Fail(error.Message);
            }
        }

        void Finish(JobState state)
        {
            Material material = state == JobState.Done ? LitMaterial.From(Template, job.GetMaterial()) : null;
            long seed = job.Status.Seed;
            string message = job.Error?.Message ?? "the job was cancelled";
            // A listener may start the next job.
            Cancel();
            if (material != null)
            {
                LastSeed = seed;
                if (Target != null)
                {
                    Target.sharedMaterial = material;
                }
                MaterialReady?.Invoke(material);
            }
            else if (state == JobState.Blocked)
            {
                Block(message);
            }
            else
            {
                Fail(message);
            }
        }

        void Block(string message)
        {
            LastError = message;
            Blocked?.Invoke();
        }

        void Fail(string message)
        {
            LastError = message;
            Debug.LogWarning(message);
            Failed?.Invoke(message);
        }
    }
}
