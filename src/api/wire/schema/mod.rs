//! The API's description of the lower layers' types, with what each field means.

/// Gives `$real` the schema of a twin. A field or a variant that only one of the two has does not compile.
macro_rules! describe {
    ($(#[$($meta:tt)*])* struct $name:ident for $real:path { $($fields:tt)* }) => {
        describe!(@twin $name $real, $(#[$($meta)*])* struct Twin { $($fields)* });
        describe!(@same $real { $($fields)* });
    };
    ($(#[$($meta:tt)*])* enum $name:ident for $real:path { $($(#[$doc:meta])* $variant:ident,)* }) => {
        describe!(@twin $name $real, $(#[$($meta)*])* enum Twin { $($(#[$doc])* $variant,)* });
        const _: fn($real) = |real| match real { $(<$real>::$variant => {})* };
    };
    (@same $real:path { $($(#[$meta:meta])* $field:ident: $kind:ty,)* }) => {
        const _: fn($real) = |$real { $($field),* }| { $(let _: $kind = $field;)* };
    };
    (@twin $name:ident $real:path, $($twin:tt)*) => {
        #[allow(dead_code, reason = "a twin is only described")]
        const _: () = {
            #[derive(serde::Serialize, utoipa::ToSchema)]
            $($twin)*

            impl utoipa::PartialSchema for $real {
                fn schema() -> super::Schema {
                    Twin::schema()
                }
            }

            impl utoipa::ToSchema for $real {
                fn name() -> std::borrow::Cow<'static, str> {
                    stringify!($name).into()
                }

                fn schemas(schemas: &mut Vec<(String, super::Schema)>) {
                    Twin::schemas(schemas);
                }
            }
        };
    };
}

mod common;
mod observe;
mod sandboxes;

type Schema = utoipa::openapi::RefOr<utoipa::openapi::Schema>;
