//! `#[test]` for the suite's own runner. It takes the built-in one's place, so no test can be missed.

use proc_macro::{TokenStream, TokenTree};

/// Hands the function to `register!`.
#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let is_keyword = |token: &TokenTree| matches!(token, TokenTree::Ident(word) if word.to_string() == "fn");
    let name = function.clone().into_iter().skip_while(|token| !is_keyword(token)).nth(1);
    let registered = format!("register!({});", name.expect("#[test] goes on a function"));
    [function, registered.parse().expect("a name is one token")].into_iter().collect()
}
