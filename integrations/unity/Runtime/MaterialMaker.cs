using System;
using System.Threading.Tasks;
using UnityEngine;

namespace Rushlight
{
    /// <summary>Makes a seamless material from a prompt, in the background.</summary>
    [AddComponentMenu("Rushlight/Material Maker")]
    public sealed class MaterialMaker : MonoBehaviour
    {
        [Tooltip("A relative repository is in StreamingAssets. It is loaded once, when first needed.")]
        public ModelSettings Model = new ModelSettings();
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

        Task<Model> loading;
        Job job;
        bool isWaitingForModel;

        public bool IsBusy => isWaitingForModel || job != null;

        /// <summary>Starts a material, in place of any unfinished one.</summary>
        public void Generate(string prompt)
        {
            Request.Prompt = prompt;
            Cancel();
            if (loading == null || loading.IsFaulted)
            {
                ModelSettings settings = Model.In(Application.streamingAssetsPath);
                loading = Task.Run(() => new Model(settings));
            }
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
            if (state != JobState.Running)
            {
                Finish(state);
            }
        }

        void OnDestroy()
        {
            Cancel();
            loading?.ContinueWith(task => task.Result.Dispose(), TaskContinuationOptions.OnlyOnRanToCompletion);
        }

        void StartJob()
        {
            if (Template == null || Settings.Preset != Preset.Unity)
            {
                Fail("a material maker needs a template, and the Unity preset");
                return;
            }
            try
            {
                job = loading.GetAwaiter().GetResult().Start(Request, Settings);
            }
            catch (RushlightException error) when (error.IsBlocked)
            {
                Blocked?.Invoke();
            }
            catch (Exception error) when (error is RushlightException || error is DllNotFoundException)
            {
                Fail(error.Message);
            }
        }

        void Finish(JobState state)
        {
            Material material = state == JobState.Done ? LitMaterial.From(Template, job.GetMaterial()) : null;
            // A listener may start the next job.
            Cancel();
            if (material != null)
            {
                if (Target != null)
                {
                    Target.sharedMaterial = material;
                }
                MaterialReady?.Invoke(material);
            }
            else if (state == JobState.Blocked)
            {
                Blocked?.Invoke();
            }
            else
            {
                Fail("rushlight could not make the material: its log says why");
            }
        }

        void Fail(string message)
        {
            Debug.LogWarning(message);
            Failed?.Invoke(message);
        }
    }
}
